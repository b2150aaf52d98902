"""Outputs that depend on what they must not: other samples, or later tokens. Each is found by changing an input."""

from collections import deque
from collections.abc import Iterator
from typing import Any, ClassVar, NamedTuple

import torch
from torch import Tensor

from sapwood._observe.calls import Call, Observer, tensors_in
from sapwood._observe.sites import Site
from sapwood._text import counted
from sapwood.checks.evidence.marks import Marks, inputs, sampled_rows
from sapwood.checks.evidence.probe import Probe, Unsafe
from sapwood.checks.problem import Problem
from sapwood.checks.run import Check, NotMade, Run

_REDUCTIONS = ("softmax", "mean", "sum", "var", "std", "linalg_vector_norm", "logsumexp", "layer_norm")
_ACROSS_ON_PURPOSE = (
    "batch_norm",
    "index",
    "gather",
    "scatter",
    "sparse",
    "dist",
    "topk",
    "sort",
    "cum",
)
"""Each word has its case in test_sequences_that_meet_on_purpose or test_samples_that_meet_on_purpose."""
_RESHAPES = ("view", "unsafe_view")
_EXTREMES = ("max", "min", "amax", "amin", "aminmax")
_TARGETS = {"nll_loss_forward": "target", "nll_loss2d_forward": "target", "gather": "index"}
_ATTENTION = ("softmax", "attention")


class _Step(NamedTuple):
    """An operator of a probe: the shapes that it took, and a copy of its first result."""

    site: Site
    shapes: list[torch.Size]
    value: Tensor
    no_grad: bool


class _Steps(Observer, list[_Step]):
    def after(self, call: Call, result: Any) -> None:
        value = next(tensors_in(result), None)
        if value is None or value.layout is not torch.strided:
            return
        if call.site.op in _RESHAPES or not (call.schema.is_view or "empty" in call.site.op):
            shapes = [tensor.shape for tensor in tensors_in(call.args)]
            self.append(_Step(call.site, shapes, value.detach().to("cpu", copy=True), not torch.is_grad_enabled()))


def _differences(probe: Probe, *changes: dict[Any, Tensor]) -> Iterator[tuple[_Step, list[Tensor]]]:
    """Each operator with the elements that each change reaches, for as long as all the calls take the same path."""
    runs = [_Steps() for _ in range(len(changes) + 1)]
    for changed, steps in zip((None, *changes), runs, strict=True):
        probe.outputs(changed, [steps])
    for plain, *others in zip(*runs, strict=False):
        if any(other.site != plain.site or other.value.shape != plain.value.shape for other in others):
            return
        yield plain, [(other.value != plain.value) & (plain.value == plain.value) for other in others]


def moved(probe: Probe, changed: dict[Any, Tensor]) -> list[Tensor]:
    """How far each element of each output moves, as a share of the output's size. Rounding counts as 0."""
    moves = []
    coarse = [p.dtype for p in probe.module.parameters() if p.is_floating_point()] + [probe.autocast or torch.float32]
    noise = max(1e-4, 4 * max(torch.finfo(dtype).eps for dtype in coarse))
    for before, after in zip(probe.plain, probe.outputs(changed), strict=True):
        if before.shape == after.shape and before.numel():
            before, after = (t.float().nan_to_num(0, 0, 0) for t in (before, after))
            move = (after - before).abs() / before.abs().max().clamp_min(1e-30)
            moves.append(move * (move > noise))
    return moves


def _replaced(tensor: Tensor, axis: int, index: int) -> Tensor | None:
    """`tensor` with its slice at `index` copied from another that differs, so that its values stay valid."""
    changed = tensor.clone()
    for other in tensor.unbind(axis):
        if not torch.equal(other, tensor.select(axis, index)):
            changed.select(axis, index).copy_(other)
            return changed
    return None


def _along(move: Tensor, axis: int) -> Tensor:
    return move.movedim(axis, 0).reshape(move.shape[axis], -1).amax(1)


class _Leak(Check):
    """Keeps the first class targets, which tell a next-token model and its time axis."""

    unfit: ClassVar[str]
    """Why it was not made, if no model is of the right sort."""

    def __init__(self, run: Run) -> None:
        super().__init__(run)
        self._targets = deque[Tensor](maxlen=8)
        self.classes: set[int] = set()
        self.sizes: set[int] = set()
        self._shifted = Marks[Tensor]()
        self.is_fused = False
        """Whether a custom Function has taken the targets, so that there may be no logits to look at."""

    def after(self, call: Call, result: Any) -> None:
        if self.run.updates >= 2 or call.site.phase != "forward":
            return
        self._follow_into_functions(call, result)
        argument = _TARGETS.get(call.schema.name)
        if argument and call.args[0].requires_grad and not call.site.function:
            self._targets.append(call.named()[argument].clone())
            self.sizes.add(self._targets[-1].numel())
            self.classes.add(call.args[0].shape[call.named().get("dim", min(1, call.args[0].ndim - 1))])

    def _follow_into_functions(self, call: Call, result: Any) -> None:
        """Keep `labels[:, 1:]` as targets once a custom Function reads them, as the fused head of TRL does."""
        if not isinstance(result, Tensor):
            return
        behind = self._shifted.on(inputs(call))
        if call.site.function:
            if behind and not any(behind[0] is target for target in self._targets):
                self._targets.append(behind[0])
                self.is_fused = True
        elif result.dtype is not torch.int64:
            return
        elif call.site.op == "slice" and result.ndim == 2 and call.args[1:3] in ((1, 1), (-1, 1)):
            self._shifted.set(result, result.clone())
        elif behind:
            self._shifted.set(result, behind[0])

    def predicted(self, ids: Tensor, axis: int) -> Tensor | None:
        """If the targets are `ids` shifted along `axis`: which positions have one, as [sequences, length - 1]."""
        if ids.ndim != 2 or ids.is_floating_point() or ids.shape[axis] < 3:
            return None
        rows = ids.movedim(axis, 1)
        for target in self._targets:
            for shape in (list(ids.shape), [size - (at == axis) for at, size in enumerate(ids.shape)]):
                if target.numel() == shape[0] * shape[1]:
                    wanted = target.to(ids.device).reshape(shape).movedim(axis, 1)[:, : rows.shape[1] - 1]
                    counts = wanted >= 0
                    if (wanted == rows[:, 1:])[counts].all() and (wanted != rows[:, :-1])[counts].sum() >= 4:
                        return counts
        return None

    def problems(self) -> Iterator[Problem]:
        found, reason = [], self.unfit
        for probe in self.run.probes.values():
            try:
                found.append(self.probe(probe))
            except NotMade:
                pass
            except Unsafe as error:
                reason = f"{type(probe.module).__name__} was not tried, since {error}"
            except Exception as error:
                reason = f"{type(probe.module).__name__} raised {type(error).__name__} when it was called again"
        if not found:
            raise NotMade(reason)
        return filter(None, found)

    def probe(self, probe: Probe) -> Problem | None:
        raise NotImplementedError


class BatchMixing(_Leak):
    """Changes one sample in eval mode, and finds the first operator in which that reaches the others.

    A model with an output for each token, whose second axis is independent, may be time-first. It is reported only if
    it predicts the next token.
    """

    kind = "batch-mixing"
    unfit = "no model gave one output for each of several different samples"

    def probe(self, probe: Probe) -> Problem | None:
        batches = [(path, x) for path, x in probe.inputs.items() if x.ndim >= 2 and len(x) > 1]
        for path, x in sorted(batches, key=lambda item: -len(sampled_rows(item[1]).unique()))[:3]:
            row = (len(x) - 1) // 2  # a recurrence reaches only the rows after it
            if (changed := _replaced(x, 0, row)) is None:
                continue
            moves = [move for move in moved(probe, {path: changed}) if move.shape[:1] == x.shape[:1] and move.any()]
            if not moves:
                continue
            mixed = [move for move in moves if not _is_alone(move, len(x), row)]
            # See test_weights_for_the_samples_beside_their_outputs.
            if len(mixed) < len(moves):  # beside the samples' own outputs, there may be weights or scores of pairs
                mixed = [move for move in mixed if move.shape[1:2] not in ((), x.shape[:1])]
            if not mixed or self._is_time_first(probe, path):  # test_a_transformer_that_is_time_first
                return None
            return self._explain(probe, path, changed, row, _along(max(mixed, key=torch.count_nonzero), 0))
        raise NotMade

    def _is_time_first(self, probe: Probe, path: Any) -> bool:
        """Whether the second axis may be the batch, since its slices do not touch each other."""
        x = probe.inputs[path]
        if self.predicted(x, 1) is not None:
            return False
        column = (x.shape[1] - 1) // 2
        if (changed := _replaced(x, 1, column)) is None:
            return x.shape[1] == 1
        return any(_is_alone(move, x.shape[1], column) for move in moved(probe, {path: changed}))

    def _explain(self, probe: Probe, path: Any, changed: Tensor, row: int, rows: Tensor) -> Problem | None:
        """The first operator with an element that depends on the sample and on the others, unless that is its job."""
        x, size = probe.inputs[path], len(changed)
        steps = list(_differences(probe, {path: changed}, {path: x[row].expand_as(x)}))
        index = next((index for index, (_, (one, rest)) in enumerate(steps) if (one & rest).any()), None)
        if index is None:
            return None
        step, others = steps[index][0], torch.cat([rows[:row], rows[row + 1 :]])
        reshapes = [(each, one) for each, (one, _) in steps[:index] if each.site.op in _RESHAPES and one.any()]
        scrambled = next((each for each, one in reshapes if _is_scrambled(one, size)), None)
        if _is_meant_to_mix(step):
            return None
        if (op := step.site.op).endswith(_REDUCTIONS) or op.startswith(_REDUCTIONS):
            later = {each.site.op for each, _ in steps[index:]}
            # See test_a_support_set_as_large_as_its_queries.
            if _is_statistic(step, size, later) or _are_other_rows(probe, x, others.max(), rows[row]):
                return None
        elif not (scrambled and op == "addmm") and _is_over_a_set(step, x):  # test_samples_that_meet_on_purpose
            return None
        message = f"In eval mode, changing sample {row} of {size} moved the outputs of {int(others.count_nonzero())} "
        message += f"of the others, by up to {others.max():.2g} times the largest output. "
        if scrambled:
            message += (
                f"This reshape of {list(scrambled.shapes[0])} to {list(scrambled.value.shape)} mixes the samples."
            )
            fix = "Move axes with permute or transpose: a reshape keeps the elements in their order."
            return self.problem(probe.module_at(scrambled.site), scrambled.site, message, fix)
        fix = "Check which axis this works along: its dim, or a layer's batch_first."
        return self.problem(
            probe.module_at(step.site), step.site, f"{message}The samples are first mixed in {op}.", fix
        )


def _is_meant_to_mix(step: _Step) -> bool:
    """A quantiser's scale, BatchNorm, a graph's edges, the routing of tokens, and what passes no gradient."""
    op = step.site.op
    is_named = op in _EXTREMES or any(word in op for word in _ACROSS_ON_PURPOSE)
    return is_named or step.no_grad or not step.value.is_floating_point()


def _is_statistic(reduction: _Step, size: int, later: set[str]) -> bool:
    """A ranking of one score for each sample, the spread that a discriminator appends, or a library's graph norm."""
    is_appended = "softmax" not in reduction.site.op and "cat" in later
    # See test_a_norm_over_the_batch_is_trusted_in_a_library, test_samples_that_meet_on_purpose.
    return reduction.shapes[0].numel() == size or is_appended or "-packages" in (reduction.site.file or "")


def _are_other_rows(probe: Probe, x: Tensor, others_moved: Tensor, own_moved: Tensor) -> bool:
    """Whether the outputs' rows may be those of another input than `x`, such as the queries for a support set."""
    has_twin = sum(other.shape == x.shape and other.dtype == x.dtype for other in probe.inputs.values()) > 1
    return bool(others_moved > (0.5 if has_twin and x.is_floating_point() else 2) * own_moved)


def _is_over_a_set(step: _Step, x: Tensor) -> bool:
    """Whether `x` may be one sequence, set or image, or has its samples compared in pairs."""
    op, pairs = step.site.op, (len(x), len(x))
    if x.ndim < (3 if x.is_floating_point() else 2) or (op == "convolution" and step.shapes[0][0] == 1):
        return True
    is_attention_by_hand = "bmm" in op and len(step.value) > 1 and step.value.shape[1:] == pairs
    if "attention" in op or "rnn" in op or is_attention_by_hand:
        return False
    return step.value.shape[:2] == pairs or any(shape[-2:] == pairs for shape in (step.value.shape, *step.shapes))


def _is_scrambled(reached: Tensor, size: int) -> bool:
    """Whether a tensor has an axis as long as the batch, and one sample is spread along each such axis."""
    axes = [axis for axis, length in enumerate(reached.shape[:-1]) if length == size]
    return bool(axes) and all(_along(reached, axis).sum() > 1 for axis in axes)


def _is_alone(move: Tensor, size: int, index: int) -> bool:
    """Whether, along a leading axis of this size, only the slice at `index` has moved."""
    axes = [axis for axis in range(min(move.ndim, 2)) if move.shape[axis] == size]
    return any(_along(move, axis).nonzero().flatten().tolist() == [index] for axis in axes)


class FutureLeak(_Leak):
    """Changes the later tokens of a next-token model's input, and looks for a change in the earlier predictions.

    A head that is fused with its loss is judged by the log-probability that it returns for each token.
    """

    kind = "future-leak"
    unfit = "no model's targets were its own inputs, shifted by one"

    def probe(self, probe: Probe) -> Problem | None:
        """Every input that holds the targets must leak: a source text may be read whole, even if it is the target."""
        found: list[Problem | None] = []
        for path, ids in probe.inputs.items():
            for axis in (1, 0):
                if (counts := self.predicted(ids, axis)) is not None:
                    found += self._try(probe, path, axis, counts)
        if not found:
            raise NotMade
        return found[0] if all(found) else None  # test_a_decoder_that_copies_its_source

    def _try(self, probe: Probe, path: Any, axis: int, counts: Tensor) -> list[Problem | None]:
        """Change the later tokens of one sequence. Give nothing if that tells nothing.

        It cuts at two places in a row, since a summary of a block leaks nothing across the block's edge.
        """
        row = int(counts.sum(1).argmax())
        positions = counts[row].nonzero().flatten()  # a prefix without targets may see all of itself
        middle = (len(positions) - 1) // 2
        verdicts: list[Problem | None] = []
        for last_kept in positions[middle : middle + 2].tolist():
            if not any(verdicts):
                verdicts += self._cut(probe, path, axis, row, positions, last_kept + 1)
        return verdicts[-1:]

    def _cut(self, probe: Probe, path: Any, axis: int, row: int, positions: Tensor, start: int) -> list[Problem | None]:
        ids = probe.inputs[path]
        changed = ids.clone()
        later, known = changed.movedim(axis, 1)[row, start : int(positions[-1]) + 2], ids[ids >= 0].unique()
        later.copy_(known[(torch.searchsorted(known, later.contiguous()) + 1) % len(known)])
        scores = self._scores(probe, path, changed, axis, row)
        if not scores:
            return []
        # Of several outputs, one may be for another loss, such as that of the previous token.
        earlier = min((move.amax(-1)[positions[positions < start]] for move in scores), key=torch.count_nonzero)
        site = self._locate(probe, {path: changed}, ids.shape[axis], start) if earlier.any() else None
        if site is None:
            return [None]
        message = f"The targets are the next tokens, yet changing the tokens from position {start} on moved the "
        message += f"predictions at {counted(int(earlier.count_nonzero()), 'earlier position')}, by up to "
        message += f"{earlier.max():.2g} times the largest score."
        fix = "Hide later positions: pass a causal mask or is_causal=True, and check its orientation."
        return [self.problem(probe.module_at(site), site, message, fix)]

    def _scores(self, probe: Probe, path: Any, changed: Tensor, axis: int, row: int) -> list[Tensor]:
        """Give how far the predictions of one sequence move, as [positions, scores], for each output that has some."""
        everything = moved(probe, {path: changed})
        outputs = [_by_position(move, changed.shape, axis) for move in everything]
        moves = [move[row] for move in outputs if move is not None and move[row].any()]
        if scores := [move for move in moves if move.shape[-1] in self.classes]:
            return scores
        if changed.numel() in self.sizes:  # the targets were shifted outside the model
            return moves
        if not self.is_fused or axis != 1 or not _is_embedded(probe, {path: changed}):
            return []
        # A token's own log-probability may depend on that token, so it stands one place later than its prediction.
        per_token = [move[row] for move in everything if move.shape == changed[:, 1:].shape and move[row].any()]
        if not per_token:
            return []
        log_probs = max(per_token, key=lambda move: float(move.max()))  # an entropy beside them hardly moves
        return [torch.cat([log_probs.new_zeros(1), log_probs])[:, None]]

    def _locate(self, probe: Probe, changed: dict[Any, Tensor], length: int, start: int) -> Site | None:
        """The first operator that the change reaches before `start`, or the triangle that should have masked it."""
        triangle, leak, lookups = None, None, 0
        for step, (reached,) in _differences(probe, changed):
            op, axes = step.site.op, [axis for axis, size in enumerate(reached.shape) if size == length]
            lookups += op == "embedding" and bool(reached.any())
            # See test_an_autoencoder_of_text_with_a_codebook, test_a_variational_autoencoder_of_text.
            if op.startswith(("randn", "normal")) or lookups > 1:
                return None  # an autoencoder reads the whole text into its code
            early = reached
            for axis in axes:
                early = early.narrow(axis, 0, start)
            attends = any(word in op for word in _ATTENTION)
            if leak is None and axes and early.any() and op not in _RESHAPES:
                is_crosswise = op == "softmax" and (step.value.sum(-1) - 1).abs().max() > 0.1
                leak = triangle if attends and triangle and not is_crosswise else step.site
            triangle = step.site if op in ("tril", "triu") else None if attends else triangle
        return leak or Site("forward", "", *probe.place)


def _is_embedded(probe: Probe, changed: dict[Any, Tensor]) -> bool:
    """Tell the tokens that a model reads from the labels that it is given."""
    return any(step.site.op == "embedding" and reached.any() for step, (reached,) in _differences(probe, changed))


def _by_position(move: Tensor, shape: torch.Size, axis: int) -> Tensor | None:
    """An output's moves as [sequences, positions, scores], if it has scores for each position, or all but the last."""
    for first, second in (shape, [size - (at == axis) for at, size in enumerate(shape)]):
        if move.ndim == 3 and move.shape[:2] != (first, second) and move.shape[::2] == (first, second):
            move = move.transpose(1, 2)
        if move.shape[:-1] in ((first, second), (first * second,)):
            return move.reshape(first, second, -1).movedim(axis, 1)
    return None
