"""Comparing search methods, by trials and by seconds."""
