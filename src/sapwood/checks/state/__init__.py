"""Checks of what outlasts a step: train and eval mode, loaded weights, and autograd graphs."""
