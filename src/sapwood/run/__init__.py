"""Runs: checkpoints, meters, logs and seeds."""
