"""From files, data sets and Python objects to rows."""
