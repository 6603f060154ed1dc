"""The agents: the threads that drive the core with real sockets, a real clock and the library."""
