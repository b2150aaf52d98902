"""A loop that has no step function is replayed from a tape of the torch calls that it made.

While the loop runs, `tape.py` records `entries`, with `arguments` in which `slots` stand for tensors. `keeper.py`
decides which of those tensors stay in memory, and `liveness.py` which entries do.

After a fault, `playback.py` makes a step of the tape. `start.py`, `slicing.py` and `gaps.py` choose its entries, and
`inputs.py` and `variables.py` name the tensors that it starts from.
"""
