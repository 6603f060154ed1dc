"""The decode side: running pulls, and holds on the offers of waiting requests."""
