"""One failing step under each front end, for the tests of real kernels and of their stand-ins."""

import torch
from torch import nn

import sapwood as sw

BAD_ROW = 2
FRONT_ENDS = ["decorator", "every_op", "watch"]


def normalised(h):
    return h / h.abs().sum(1, keepdim=True)


def finding_on(x, loss_of, front_end, **options):
    """The finding of one step on the batch `x`. `loss_of` is given the output of a linear layer."""
    model = nn.Linear(x.shape[1], x.shape[1], bias=False).to(x.device, x.dtype)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)

    def step(x):
        loss = loss_of(model(x))
        loss.backward()
        optimizer.step()
        return loss

    if front_end == "watch":
        with sw.watch(on_fault="skip", **options) as guard:
            step(x)
    else:
        guard = sw.Guard(model, optimizer, on_fault="skip", every_op=front_end == "every_op", **options)
        guard(step)(x)
    (finding,) = guard.findings
    assert not finding.notes and model.weight.isfinite().all()
    return finding
