"""Running users' code (rewards, tools and agents) in threads, forks or the event loop."""
