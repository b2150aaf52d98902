"""What the checks draw on: notes on tensors, the Python stack, the passes over the data, and extra calls of a model."""
