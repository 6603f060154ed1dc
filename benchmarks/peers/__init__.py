"""Other ways to move the same blocks between two processes. They talk only over loopback."""
