"""What runs in a benchmark's processes. It uses public names alone, so any release can run it."""
