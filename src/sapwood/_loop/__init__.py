"""What a training loop does, read once for the guard, the watch and the checks."""
