"""What a training loop does, read once for the guard, the watch and the checks.

`hooks.py` wraps torch, `tracker.py` turns its calls into the events of `events.py`, and `listeners.py` says who is
told. This package knows nothing of NaNs, tapes or checks.
"""
