"""Checks of what turns a loss into new weights: gradients, clipping, optimizers, schedulers and precision."""
