"""Finds where a bad value was born, by following it through a replay of the step.

The first NaN of a step is often harmless, and so is the -Inf of a mask. So each non-finite element is labelled with its
origin, and the origin to blame is the one whose label arrives in the damage:

    scores = scores.masked_fill(future, -inf)   # origin 1, a mask: the softmax turns it into zeros
    logs = torch.where(p > 0, p.log(), 0)       # origin 2: the `where` drops it
    loss = (logs / lengths).mean()              # origin 3, a 0/0: its label is in the loss

Labels move by experiment. When an operator's outputs are non-finite, it is run again with one origin's values made
harmless. What becomes finite came from that origin, and what stays non-finite was born there.

    trace.py        runs a replay under blame; start here
    tracker.py      the observer, which labels the outputs of each operator
    attribution.py  the experiment on one operator
    taint.py        origins, and the labels that storages carry
    sources.py      values that no operator wrote: arguments, state, garbage (unwritten.py), kernels (unseen.py)
    collectives.py  values that come from other ranks
    clues.py        what happened shortly before a birth, for the words of the report
    healing.py      replays in which an origin is made harmless, to test that it is the cause
    raised.py       from an exception to its cause, with tracebacks.py and refusals.py
"""
