"""What `pdkv bench` measures, on one host or between two."""
