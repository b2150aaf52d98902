"""Reading tensors for NaN and Inf."""
