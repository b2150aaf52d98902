"""The most memory that tensors hold, from torch's profiler."""

import torch

import sapwood as sw


def peak_bytes(run, model, optimizer):
    """During `run()`, with the weights and the optimizer's state."""
    optimizer.zero_grad()
    held = sum(t.nbytes for t in sw.tree.leaves([model.state_dict(), list(optimizer.state.values())]))
    with torch.profiler.profile(profile_memory=True) as profile:
        run()
    events = sorted(profile.profiler.kineto_results.events(), key=lambda event: event.start_ns())
    changes = torch.tensor([event.nbytes() for event in events if event.name() == "[memory]"])
    return held + int(changes.cumsum(0).max())
