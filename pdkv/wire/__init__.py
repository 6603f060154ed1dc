"""The control plane: its messages, its ZeroMQ endpoint and its keys."""
