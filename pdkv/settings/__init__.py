"""What a user can set, how it is parsed, and the warnings about it."""
