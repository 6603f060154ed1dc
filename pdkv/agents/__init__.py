"""The public classes. They check a caller's arguments, and hand the work to the core."""
