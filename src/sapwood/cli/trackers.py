"""Sends the entries of a run's record to TensorBoard or to Weights & Biases. Neither is imported before the first."""

import collections
import importlib.util
import os
import textwrap
from typing import Any

Entry = dict[str, Any]

_LONGEST_ALERT = 4000
"""Characters. W&B refuses an alert's text of over 4,096."""


class TensorBoard:
    """Writes each entry as text and as a mark, under `runs/`, where `SummaryWriter` has its own folders by default."""

    def __init__(self) -> None:
        self._folder = os.path.abspath("runs")

    def __str__(self) -> str:
        return "tensorboard"

    def __call__(self, entry: Entry) -> None:
        from torch.utils.tensorboard import SummaryWriter

        tag, step = f"sapwood/{entry['kind']}", _step_of(entry)
        # Closed each time, so that the entry survives a kill, and the writer's thread does not stay.
        with SummaryWriter(os.path.join(self._folder, f"sapwood-{entry['run']}")) as writer:
            writer.add_text(tag, textwrap.indent(entry["text"], "    "), step)  # which Markdown shows as it is
            writer.add_scalar(tag, 1, step)

    def close(self) -> None:
        pass


class WandB:
    """Adds each entry to the summary of the script's run, and raises an alert. With no such run it starts its own.

    It never calls `log`, which would move the step that the script's own numbers are logged at.
    """

    def __init__(self) -> None:
        self._own_run: Any = None
        self._counts: collections.Counter[str] = collections.Counter()

    def __str__(self) -> str:
        return "wandb"

    def __call__(self, entry: Entry) -> None:
        import wandb

        kind = entry["kind"]
        run = wandb.run or self._own_run
        if run is None and kind == "end":  # the script has finished its run
            return
        if run is None:
            quiet = wandb.Settings(console="off", silent=True)
            run = self._own_run = wandb.init(job_type="sapwood", reinit="create_new", settings=quiet)
        self._counts[kind] += 1
        run.summary[f"sapwood/{kind}"] = entry["text"]
        run.summary[f"sapwood/{kind}_step"] = _step_of(entry)
        run.summary[f"sapwood/{kind}_count"] = self._counts[kind]
        if kind not in ("spike", "end"):
            run.alert(title=f"Sapwood: {kind} at step {_step_of(entry)}", text=entry["text"][:_LONGEST_ALERT])

    def close(self) -> None:
        if self._own_run is not None:
            self._own_run.finish()


def named(name: str) -> TensorBoard | WandB:
    """Make a tracker. A missing package is an error now, and not on the third day."""
    if importlib.util.find_spec(name) is None:
        raise ImportError(f"--report-to {name} needs that package: pip install {name}")
    return TensorBoard() if name == "tensorboard" else WandB()


def _step_of(entry: Entry) -> int:
    """Prefer the trainer's count, by which the script's own curves are drawn."""
    trainers = entry.get("trainer_step")
    return int(entry["step"] if trainers is None else trainers)
