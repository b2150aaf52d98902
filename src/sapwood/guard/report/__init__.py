"""Putting what was found into words."""
