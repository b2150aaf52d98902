"""Finding the samples that cause a fault."""
