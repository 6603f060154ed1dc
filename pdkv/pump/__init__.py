"""What Python does for the pump in csrc/pump: it makes the copier, and calls the library."""
