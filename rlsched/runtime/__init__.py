"""Calling a built kernel: arrays, watching weights for changes, and export."""
