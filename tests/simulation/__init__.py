"""A whole fleet on the real core, in one thread, on simulated time. A seed replays exactly."""
