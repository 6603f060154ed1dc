"""The rows of overheads.py. Each takes a function that scales its sizes, and yields Figures."""
