"""Engines as seen from outside: readings of their control ports, and the monitor's routes."""
