"""Puts what the comparison has found into words."""
