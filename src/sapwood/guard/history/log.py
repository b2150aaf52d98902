"""The history of a run. A step only leaves its raw numbers, which become entries many at a time."""

import array
import math
from collections import deque
from collections.abc import Iterable, Sequence

from sapwood._loop.training import Training
from sapwood.guard.history.steps import Gradients, Outcome, Step
from sapwood.guard.step.record import Measure, StepRecord

LENGTH = 1000
_AT_A_TIME = 64


class StepLog:
    def __init__(self, steps: Iterable[Step] = ()) -> None:
        self._steps = deque(steps, LENGTH)
        self._raw: list[tuple[Training, int, float | None, float | None, Outcome, Sequence[Measure]]] = []
        self._names: dict[int, str] = {}
        self._modules: dict[int, tuple[list[int], tuple[str, ...]]] = {}

    def write(self, record: StepRecord, outcome: Outcome, measures: Sequence[Measure]) -> None:
        self._raw.append((record.training, record.number, record.loss, record.scale, outcome, measures))
        if len(self._raw) >= _AT_A_TIME or len(measures) > _AT_A_TIME or not self._names:
            self.steps()

    def steps(self) -> deque[Step]:
        """The entries, oldest first. They hold no tensor."""
        raw, self._raw, steps = self._raw, [], self._steps
        for training, number, loss, scale, outcome, measures in raw:
            only = max(steps[-1].optimizer, 0) if steps else 0
            last = measures[-1] if measures else Measure(only if len(training.optimizers) < 2 else -1)
            if outcome == "failed" and last.norm is None and all(s.optimizer != last.optimizer for s in steps):
                last = Measure(only if len(training.optimizers) < 2 else -1)  # as when a later optimizer ends each step
            parts = {
                m.optimizer: Gradients(m.norm, self._modules_of(training, m), array.array("f", m.squares).tobytes())
                for m in measures
                if m.norm is not None
            }
            norm = math.hypot(*[part.norm for part in parts.values()]) if parts else None
            if steps and steps[-1].step == number and steps[-1].grad_norm is None and steps[-1].outcome == "ok":
                earlier = steps.pop().loss  # the micro-batches of a framework's step have its number, and are one entry
                loss = loss if loss is None or earlier is None else loss + earlier
            step = Step(
                step=number,
                loss=loss,
                grad_norm=norm,
                lr=last.lr,
                scale=scale,
                outcome=outcome,
                optimizer=last.optimizer,
                gradients=tuple(parts.values()),
                rates=tuple(last.rates) if len(last.rates) > 1 else (),
            )
            steps.append(step)
        return steps

    def forget_models(self) -> None:
        """Let go of their parameters, whose ids others may get."""
        self.steps()
        self._names, self._modules = {}, {}

    def _modules_of(self, training: Training, measure: Measure) -> tuple[str, ...]:
        """Which parameters have gradients may change at each step, as experts take turns, so all names are kept."""
        ids, known = [*map(id, measure.parameters)], self._modules.get(measure.optimizer)
        if known is None or known[0] != ids:
            if not self._names.keys() >= set(ids):
                names = {id(parameter): name.rpartition(".")[0] for name, parameter in training.named_parameters()}
                self._names = dict.fromkeys(ids, "") | names
            known = self._modules[measure.optimizer] = ids, tuple(self._names[key] for key in ids)
        return known[1]
