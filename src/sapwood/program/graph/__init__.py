"""Questions about a record, for drawings and for checks."""
