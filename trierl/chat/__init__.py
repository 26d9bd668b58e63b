"""Between text and token ids: messages, chat templates, control tokens and replies."""
