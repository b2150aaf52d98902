"""Capturing, storing and restoring the state of named objects, for checkpoints and cores alike."""
