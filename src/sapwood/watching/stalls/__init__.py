"""Says where a run waits when it stops moving, and which process it has lost."""
