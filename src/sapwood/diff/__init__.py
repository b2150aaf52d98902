"""`sapwood diff`: finds where two training runs that should agree first part.

`probe/` runs inside the user's scripts and writes small records. `compare/` holds pure functions of those records.
`inquiry.py` decides which runs to make, and `runs.py` makes them. Only `probe/` imports torch.
"""
