"""Threads, sockets and the clock: all that runs a core in a real process."""
