"""What the explainers of everyday errors look at: a replay's lineage, the live graph, the frames and the source."""
