"""The offering side: an engine's offers, and the desk that answers their readers."""
