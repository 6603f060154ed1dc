"""The checks of `pdkv doctor`: this host, the way to a peer, and the acceptance run."""
