"""Takes gradients away from an update, in a way that lets the loop go on."""

import torch
from torch import Tensor
from torch.optim import Optimizer

from sapwood import _ranks
from sapwood._loop.index import ModelIndex, parameters_of
from sapwood._state.mismatch import is_torchs_own
from sapwood.guard.step.client import Client
from sapwood.guard.step.company import Company
from sapwood.guard.step.record import AppliedUpdate


class DroppedGradients:
    """Sets gradients to None, since an optimizer then passes over their parameters.

    Some loops keep their gradients in fixed memory: a CUDA graph writes to it, or it is a part of one flat buffer.
    Such a loop would never train again with a `.grad` of None, so `put_back` gives it the same tensors, as zeros.
    """

    def __init__(self, client: Client) -> None:
        self._step_goes_on = client.on_stop is None
        self._static: dict[int, tuple[Tensor, Tensor]] = {}
        self._loose: list[Tensor] = []

    def keep_from(
        self, optimizer: Optimizer | None, index: ModelIndex, company: Company, *, are_static: bool
    ) -> AppliedUpdate | None:
        """Take the gradients away from an optimizer. If its update has to run all the same, on zeros, describe that."""
        if optimizer is None or not self._may_reduce_by_itself(optimizer, company):
            self._drop(index, are_static=are_static)
            return None
        for parameter in index.parameters:
            if parameter.grad is not None:
                parameter.grad = _zeroed(parameter.grad)
        trained = [parameter for parameter in parameters_of(optimizer) if parameter.grad is not None]
        return AppliedUpdate(optimizer, trained, norm=0.0, is_certain=False, settings={})

    def keep_from_the_loop(self, gradients: list[Tensor], index: ModelIndex) -> None:
        """Take away `gradients` that the loop goes on to use itself. It would fail on None, so they become zeros.

        It may hold them outside any `.grad`, as it does the results of `autograd.grad`.
        """
        self._drop(index, are_static=True)
        self._loose += gradients
        if self._step_goes_on:
            self.put_back()

    def put_back(self) -> None:
        for gradient in self._loose:
            _zeroed(gradient)
        for parameter, gradient in self._static.values():
            parameter.grad = _zeroed(gradient)

    def _drop(self, index: ModelIndex, *, are_static: bool) -> None:
        for parameter in index.parameters:
            gradient = parameter.grad
            if gradient is not None and (are_static or _is_part_of_a_buffer(gradient)):
                self._static[id(parameter)] = parameter, gradient
        index.drop_gradients()

    def _may_reduce_by_itself(self, optimizer: Optimizer, company: Company) -> bool:
        """Tell whether other ranks may be waiting inside this update, as they do in nanochat's optimizers.

        This rank must then take part, so it gives zeros in the place of its bad gradients.
        """
        is_alone = company.group is None and _ranks.world_size() > 1
        return is_alone and self._step_goes_on and not is_torchs_own(optimizer)


def _zeroed(gradient: Tensor) -> Tensor:
    """Fill a gradient with zeros. Autograd may have expanded one number to its shape, which cannot be written to."""
    if gradient.layout is torch.strided and 0 in gradient.stride() and not gradient.is_contiguous():
        gradient.data = torch.zeros(gradient.shape, dtype=gradient.dtype, device=gradient.device)
        return gradient
    with torch.no_grad():
        return gradient.zero_()


def _is_part_of_a_buffer(gradient: Tensor) -> bool:
    if type(gradient) is not Tensor or gradient.layout is not torch.strided:
        return False
    return gradient.untyped_storage().nbytes() > gradient.nbytes
