"""Adapters from inference engines to pdkv's public API."""
