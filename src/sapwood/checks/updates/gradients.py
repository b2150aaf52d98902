"""Parameters that shape the loss and learn nothing from it: where their gradient is cut, or turns to zero."""

import contextlib
from collections import Counter, defaultdict
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from sapwood._observe.calls import Call, tensors_in
from sapwood._observe.frames import variables_of
from sapwood._observe.sites import Site, users_frame
from sapwood.checks.evidence import stack
from sapwood.checks.evidence.marks import Marks, inputs, is_all_zero, sampled_rows, tensors_of
from sapwood.checks.evidence.probe import Probe
from sapwood.checks.evidence.stack import Place
from sapwood.checks.problem import Problem
from sapwood.checks.run import ENOUGH, BackwardPass, Check, Run, WeightUpdate

_FLAT = {
    ("softmax", "log_softmax", "safe_softmax", "native_layer_norm"): "Take it over an axis of more than one value.",
    ("round", "floor", "ceil", "trunc", "sign", "sgn"): "Use a straight-through estimator: x + (rounded - x).detach().",
    ("normal",): "Draw with mean + std * torch.randn_like(std), or with rsample().",
}
"""The operators whose zero gradient is a bug. A product with a zero is not: that is how terms are switched off."""

_SATURATING = ("relu", "clamp", "clamp_min", "clamp_max", "hardtanh", "sigmoid", "tanh")
_LEAVING = ("local_scalar_dense", "detach")
"""The operators behind `item` and `numpy`."""


class _Cause(NamedTuple):
    place: Site | Place
    reason: str
    fix: str
    may_freeze: bool = False
    """Whether it is also a way to hold a teacher or a backbone still."""
    is_unrecorded: bool = False
    """Whether the parameter itself is used under no_grad, which is the usual way."""


_ON_PURPOSE = _Cause(Place(), "", "")
_Flows = dict[_Cause | None, frozenset[int]]
"""The parameters behind a value for each cut, and under None those that it is still joined to."""


class NoGradient(Check):
    """Once some parameters have had no gradient, it follows their values and their gradients for a few steps.

    A value that goes through Python, as in `math.exp(t.item())`, is found inside a model by changing the parameter and
    calling the model again. Outside a model, it is found only if it comes back unchanged.
    """

    kind = "no-gradient"

    def __init__(self, run: Run) -> None:
        super().__init__(run)
        self._reached: set[int] = set()
        self._learning: set[int] = set()
        self._starved: dict[int, Tensor] = {}
        self._steps = Counter[int]()
        self._causes: dict[int, _Cause] = {}
        self._cuts, self._zeros = _Cuts(), _Zeros()
        self._outputs = Marks[nn.Module]()  # of the modules in which no parameter learns
        self._called_at: dict[nn.Module, Place] = {}
        self._used: set[nn.Module] = set()
        self._until = 0

    def _is_following(self) -> bool:
        return bool(self._starved) and self.run.updates < self._until

    def after(self, call: Call, result: Any) -> None:
        if self._is_following() and call.site.phase != "optimizer":
            if call.site.phase == "forward":  # an average that is kept by hand needs no gradient
                self._learning.update(self._cuts.sources.on(call.written()))  # test_a_codebook_that_is_averaged_by_hand
            self._used.update(self._outputs.on(inputs(call)))
            self._cuts.after(call, result)
            self._zeros.after(call, result)

    def returned(self, module: nn.Module, arguments: Any, result: Any) -> None:
        """Notes the layers whose result could take their input's place. A head's, or one passed on, may go unused."""
        if self._is_following() and torch.is_grad_enabled():
            outputs = [tensor for tensor in tensors_of(result) if tensor.numel()]
            self._used.update(self._outputs.on([*outputs, *tensors_in(list(vars(module).values()))]))
            keeps_shape = outputs and [t.shape for t in tensors_of(arguments)[:1]] == [outputs[0].shape]
            # See test_a_head_whose_result_the_model_drops.
            if self.run.running and keeps_shape and self._is_starved(module):
                self._outputs.set(outputs, module)
                self._called_at[module] = stack.here()

    def _is_starved(self, module: nn.Module) -> bool:
        return self.run.trains(module) and self._learning.isdisjoint(map(id, module.parameters()))

    def before_backward(self, backward: BackwardPass) -> None:
        self._causes |= self._cuts.behind(backward.losses)

    def after_backward(self, backward: BackwardPass) -> None:
        self._read(backward.leaves)
        for leaf in backward.leaves:
            if id(leaf) in self._starved and (cause := self._zeros.marks.get(leaf.grad)):
                self._causes[id(leaf)] = cause

    def update(self, update: WeightUpdate) -> None:
        self._read(update.parameters)
        starved = {id(p): p for p in update.parameters if p.requires_grad and id(p) not in self._learning}
        self._steps.update(starved.keys())
        if starved.keys() - self._starved.keys():
            self._until = self.run.updates + 4
        self._starved = {key: p for key, p in (self._starved | starved).items() if key not in self._learning}
        if self.run.updates < self._until:
            self._cuts.start_at([p for key, p in self._starved.items() if key not in self._reached])
            self._zeros = _Zeros([p for key, p in self._starved.items() if key in self._reached])

    def _read(self, parameters: list[Tensor]) -> None:
        for parameter in parameters:
            if id(parameter) not in self._learning and parameter.grad is not None:
                self._reached.add(id(parameter))
                if not is_all_zero(parameter.grad):
                    self._learning.add(id(parameter))

    def problems(self) -> Iterator[Problem]:
        self.need_optimizer()
        for module in self._called_at.keys() - self._used:
            reason = "its module is called here, but nothing reads the result"
            dropped = _Cause(self._called_at[module], reason, "Use the result, or remove the call.")
            self._causes = dict.fromkeys(map(id, module.parameters()), dropped) | self._causes
        self._try_exits()
        teachers = self._teachers() if any(cause.may_freeze for cause in self._causes.values()) else set()
        adapters = self._are_adapters()
        for key, parameter in self._starved.items():
            cause = self._causes.get(key, _ON_PURPOSE)
            if cause.is_unrecorded and not adapters:  # test_a_backbone_under_no_grad_that_the_optimizer_holds
                continue
            # See test_a_backbone_in_eval_mode_that_is_detached, test_a_teacher_that_is_built_like_its_student.
            is_frozen = cause.may_freeze and (key in teachers or self.run.is_in_eval_mode(parameter))
            if cause.reason and not is_frozen and key not in self._learning and self._steps[key] >= ENOUGH:
                state = "exactly zero" if key in self._reached else "None"
                message = f"Its gradient was {state} in all {self._steps[key]} updates: {cause.reason}."
                yield self.problem(parameter, cause.place, message, cause.fix)

    def _try_exits(self) -> None:
        """Find by experiment the values that go through Python's arithmetic, and come back into a model's output."""
        suspects = defaultdict[Site, list[Tensor]](list)
        for key, site in self._cuts.exits.items():
            if key in self._starved and key not in self._causes and key not in self._reached:
                suspects[site].append(self._starved[key])
        for site, parameters in suspects.items():
            if any(_depends_unseen(probe, parameters) for probe in self.run.probes.values()):
                self._causes |= dict.fromkeys(map(id, parameters), _lost(site, "a conversion to a Python value"))

    def _are_adapters(self) -> bool:
        """Whether the parameters without a gradient are a few that were picked for the optimizer from frozen ones."""
        parameters = [parameter for model in self.run.called.values() for parameter in model.parameters()]
        frozen = sum(p.numel() for p in parameters if not p.requires_grad and id(p) not in self.run.optimized)
        return frozen > sum(parameter.numel() for parameter in self._starved.values())

    def _teachers(self) -> set[int]:
        """The parameters of the networks that learn nothing, and are built like one that does."""
        networks = [m for _, m in self.run.members() if isinstance(m, nn.Module) and next(m.children(), None)]
        shapes = {network: [p.shape for p in network.parameters()] for network in networks}
        students = [shapes[m] for m in networks if not self._learning.isdisjoint(map(id, m.parameters()))]
        return {id(p) for m in networks if self._is_starved(m) and shapes[m] in students for p in m.parameters()}


def _depends_unseen(probe: Probe, parameters: list[Tensor]) -> bool:
    """Tell whether changing `parameters` moves an output whose graph does not hold them.

    An output whose graph does hold them is merely unused (test_heads_that_are_unused_or_switched_off).
    """
    if set(map(id, parameters)).isdisjoint(map(id, probe.module.parameters())):
        return False
    with contextlib.suppress(Exception):  # batch-mixing gives the reason
        before = probe.outputs(apart_from=parameters)
        if _are_equal(before, probe.outputs(apart_from=parameters)):  # else it is not repeatable
            with _nudged(parameters):
                return not _are_equal(before, probe.outputs(apart_from=parameters))
    return False


def _are_equal(first: list[Tensor], second: list[Tensor]) -> bool:
    return len(first) == len(second) and all(map(torch.equal, first, second))


@contextlib.contextmanager
def _nudged(parameters: list[Tensor]) -> Iterator[None]:
    originals = [parameter.data for parameter in parameters]
    try:
        for parameter, original in zip(parameters, originals, strict=True):
            parameter.data = 1.1 * original + 0.1
        yield
    finally:
        for parameter, original in zip(parameters, originals, strict=True):
            parameter.data = original


class _Cuts:
    """Follows the values of parameters that have no gradient. One that reaches a loss has lost its graph on the way."""

    def __init__(self) -> None:
        self.sources = Marks[int]()
        self._flows = Marks[tuple[Site | None, _Flows]]()  # with the operator that made the tensor
        self._numbers: dict[float, tuple[Site, _Flows]] = {}  # by a tensor's first value, which may leave for Python
        self.exits: dict[int, Site] = {}
        """For a parameter: where a value that was made from it left for Python, in which no operator follows it."""

    def start_at(self, parameters: list[Tensor]) -> None:
        self.sources = Marks()
        for parameter in parameters:
            self.sources.set(parameter, id(parameter))
            self._flows.set(parameter, (None, {None: frozenset([id(parameter)])}))

    def after(self, call: Call, result: Any) -> None:
        site = call.site
        if not self.sources or site.phase != "forward" or site.op.endswith("_like") or site.op.startswith("new_"):
            return
        flows, tensors = self._from_python(call), inputs(call)
        has_target = site.op.endswith("_loss") and any(tensor.requires_grad for tensor in tensors)
        for tensor in tensors:
            made, behind = self._flows.get(tensor) or (None, {})
            for cause, keys in behind.items():
                if cause is None and not call.schema.is_view:
                    cause = _cut(tensor, made, site)
                # See test_a_random_network_that_is_a_target.
                if has_target and cause is not None and cause.may_freeze:  # a fixed network that another imitates
                    continue
                flows[cause] = flows.get(cause, frozenset()) | keys
        flows.pop(_ON_PURPOSE, None)
        is_plain_detach = site.op == "detach" and call.args[0].requires_grad
        if site.op in _LEAVING and not is_plain_detach:
            for keys in flows.values():
                self.exits = dict.fromkeys(keys, site) | self.exits
        if flows and (number := _telling_number(next(tensors_in(result), result))):
            self._numbers[number] = site, flows
        if flows and (is_plain_detach or not call.schema.is_view or site.op == "lift_fresh"):
            self._flows.set(result, (site, flows))

    def _from_python(self, call: Call) -> _Flows:
        """Give the flows of a number that left for Python, and comes back unchanged."""
        is_new = call.site.op == "lift_fresh"
        numbers = [_telling_number(value) for value in call.args if is_new or type(value) is float]
        site, flows = next((self._numbers[number] for number in numbers if number in self._numbers), (call.site, {}))
        site = site if site.op in _LEAVING else call.site
        return {cause or _lost(site, "a conversion to a Python value"): keys for cause, keys in flows.items()}

    def behind(self, losses: list[Tensor]) -> dict[int, _Cause]:
        causes: dict[int, _Cause] = {}
        for made, flows in self._flows.on(losses):
            for cause, keys in flows.items():
                if cause := cause or (_lost(made, "detach") if made and made.op == "detach" else None):
                    causes |= dict.fromkeys(keys, cause)
        return causes


def _telling_number(value: Any) -> float | None:
    """A number, or a tensor's first, if it has too many digits to be met again by chance."""
    if isinstance(value, Tensor):
        value = sampled_rows(value[:1] if value.ndim else value).flatten()[:1].sum().item()
    return value if type(value) is float and value * 4096 % 1 else None


def _cut(tensor: Tensor, made: Site | None, site: Site) -> _Cause | None:
    """Why the operator at `site` passes no gradient back to the parameters behind `tensor`."""
    if torch.is_grad_enabled():
        return None if tensor.requires_grad else _lost(made or site, (made or site).op)
    for frame in stack.frames():
        if frame.f_code.co_qualname == "CheckpointFunction.forward" and (caller := users_frame(frame)):
            # See test_a_frozen_part_inside_a_reentrant_checkpoint.
            if any(given.requires_grad for given in tensors_in(variables_of(frame)["args"])):
                return _ON_PURPOSE
            place = Place(caller.f_code.co_filename, caller.f_lineno)
            return _Cause(
                place, "no input of this reentrant checkpoint requires a gradient", "Pass use_reentrant=False."
            )
    if site.op == "normal":
        return _Cause(site, "the loss depends on it only through a sample, which has no gradient", _FLAT["normal",])
    # See test_a_function_that_gives_one_input_no_gradient.
    if site.function:  # whose own backward decides
        return _ON_PURPOSE
    return _lost(site, "no_grad")._replace(is_unrecorded=tensor.is_leaf)


def _lost(site: Site, op: str) -> _Cause:
    fix = "Keep the value a differentiable tensor. To freeze the parameter, set requires_grad_(False)."
    reason = f"the loss depends on it, but {op} cuts the graph between them"
    return _Cause(site, reason, fix, may_freeze=op in ("detach", "no_grad"))


class _Zeros:
    """Marks each tensor of zeros with what made it so."""

    def __init__(self, parameters: list[Tensor] | None = None) -> None:
        self.marks = Marks[_Cause]()
        self._wanted = bool(parameters)
        self._stuck = Marks[bool]()
        self._stuck.set([p for p in parameters or () if is_all_zero(p)], True)

    def after(self, call: Call, result: Any) -> None:
        if not self._wanted or call.schema.is_view:
            return
        for tensor in tensors_in(result):
            self.marks.set(tensor, self._cause(call) if tensor.is_floating_point() and is_all_zero(tensor) else None)

    def _cause(self, call: Call) -> _Cause:
        site, tensors = call.site, inputs(call)
        if site.phase == "backward" and not self.marks.on(tensors[:1]):  # the gradient came in whole
            fix = next((fix for names, fix in _FLAT.items() if site.op in names), None)
            is_hinge = site.module is None or all(tensor.numel() == 1 for tensor in tensors)  # which may be met
            if site.op in _SATURATING and not is_hinge:  # test_a_penalty_that_is_met
                fix = "Its inputs are all in its flat region: rescale them, or change the initialisation."
            if fix:
                return _Cause(site, f"the backward of {site.op} turns it to zero", fix)
        if earlier := self.marks.on(tensors):
            return _ON_PURPOSE if _ON_PURPOSE in earlier else earlier[0]
        if self._stuck.on(tensors):
            reason = "it passes through a weight that is all zero, and that gets no gradient either"
            return _Cause(site, reason, "Initialise only one factor of a product to zero, and the others randomly.")
        return _ON_PURPOSE
