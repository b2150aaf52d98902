"""Casts text and other values to the types that annotations ask for."""
