"""Checks of the data: its repeats, its order, and the validation set."""
