"""Observers that find where a bad value was born."""
