"""Checks of what a model and its loss compute."""
