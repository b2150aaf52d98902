"""A loop that has no step function is replayed from a tape of the torch calls that it made."""
