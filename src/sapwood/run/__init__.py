"""Runs: checkpoints, meters, logs and seeds."""

from sapwood._files import ensure_parents
from sapwood.run.checkpoints.manager import Checkpoints
from sapwood.run.logs import log_to
from sapwood.run.meters import AverageMeter, AverageMeterGroup
from sapwood.run.parameters import count_parameters
from sapwood.run.results import write_json
from sapwood.run.seed import set_seed

__all__ = [
    "AverageMeter",
    "AverageMeterGroup",
    "Checkpoints",
    "count_parameters",
    "ensure_parents",
    "log_to",
    "set_seed",
    "write_json",
]
