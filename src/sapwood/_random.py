"""The global random state of Python, NumPy and torch."""

import contextlib
import ctypes
import functools
import random
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
import torch
from numpy.random import MT19937, get_bit_generator  # type: ignore[attr-defined]

from sapwood import _torch

RandomState = dict[str, Any]

_TWISTER_BYTES = 625 * 4  # a Mersenne Twister's 624 words and its position


def capture(devices: Iterable[torch.device] | None = None) -> RandomState:
    """The state of the CPU's generators and those of `devices`. It is cheap enough for each step.

    With no `devices`, it takes those of the accelerator, unless that is idle.
    """
    return {"python": random.getstate(), "numpy": _numpy_state(), **capture_torchs(devices)}


def capture_torchs(devices: Iterable[torch.device] | None = None) -> RandomState:
    """The same without Python's and NumPy's, from which no function of torch draws."""
    state = {"cpu": torch.default_generator.get_state()}
    for device in _awake_devices() if devices is None else devices:
        module: Any = getattr(torch, device.type, None)
        if hasattr(module, "get_rng_state"):  # the CPU, the meta device and some backends have none
            state[f"{device.type}:{device.index or 0}"] = module.get_rng_state(device)
    return state


def restore(state: RandomState) -> None:
    """Put back what `capture` gave. The state of a device that this machine lacks is passed over."""
    if "python" in state:
        version, words, gauss = state["python"]
        random.setstate((version, tuple(words), gauss))
        np.random.set_state(state["numpy"])
        _numpy_state_with.cache_clear()
    torch.set_rng_state(state["cpu"])
    for name in filter(_torch.has_device, accelerators_in(state)):
        torch.get_device_module(name).set_rng_state(state[name], torch.device(name))


def accelerators_in(state: RandomState) -> list[str]:
    """The names of the devices besides the CPU whose generators `state` holds."""
    return [name for name in state if name not in ("python", "numpy", "cpu")]


@contextlib.contextmanager
def kept(devices: Iterable[torch.device] | None = None) -> Iterator[None]:
    """Undo whatever the block draws from the generators that `capture(devices)` takes."""
    _numpy_state_with.cache_clear()
    state = capture(devices)
    try:
        yield
    finally:
        restore(state)


def has_hidden_state(module: torch.nn.Module) -> bool:
    """Whether a module draws from a state that cannot be captured, as cuDNN's dropout between recurrent layers does."""
    drops = isinstance(module, torch.nn.RNNBase) and module.training and module.dropout > 0 and module.num_layers > 1
    return drops and torch.backends.cudnn.enabled and any(parameter.is_cuda for parameter in module.parameters())


def _awake_devices() -> list[torch.device]:
    if (accelerator := _torch.accelerator()) is None:
        return []
    module = torch.get_device_module(accelerator)
    awake = getattr(module, "is_initialized", module.is_available)()
    return [torch.device(accelerator.type, index) for index in range(module.device_count() if awake else 0)]


def _numpy_state() -> dict[str, Any]:
    """NumPy is slow to give its state, and most steps draw nothing from it. Its `ctypes` interface shows a change."""
    generator = get_bit_generator()
    if type(generator) is MT19937:
        state = _numpy_state_with(_words_of(generator).raw)
        if not state["has_gauss"]:  # a normal draw that is held back can be used with no change in those words
            return state
    return np.random.get_state(legacy=False)


@functools.lru_cache(maxsize=1)
def _words_of(generator: Any) -> Any:
    """A view of its memory, which the cache keeps alive."""
    return (ctypes.c_char * _TWISTER_BYTES).from_address(generator.ctypes.state_address)


@functools.lru_cache(maxsize=1)
def _numpy_state_with(words: bytes) -> dict[str, Any]:
    return np.random.get_state(legacy=False)
