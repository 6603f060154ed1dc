"""Pure functions that decide what to read, from whom, and in which way."""
