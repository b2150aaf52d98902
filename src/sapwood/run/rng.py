"""The random state of Python, NumPy and torch, on every device in use."""

import ctypes
import functools
import random
from typing import Any

import numpy as np
import torch

RandomState = dict[str, Any]

_MT19937_BYTES = 625 * 4  # its 624 words and its position


def capture() -> RandomState:
    """The state of every global generator. Cheap enough for each step, and it wakes no idle accelerator."""
    state = {"python": random.getstate(), "numpy": _numpy_state(), "cpu": torch.get_rng_state()}
    for device in _devices_in_use():
        state[device] = torch.get_device_module(device).get_rng_state(torch.device(device))
    return state


def restore(state: RandomState) -> None:
    """Put back what `capture` gave. The state of a device that this machine lacks is passed over."""
    version, words, gauss = state["python"]
    random.setstate((version, tuple(words), gauss))
    np.random.set_state(state["numpy"])
    _numpy_state_for.cache_clear()
    torch.set_rng_state(state["cpu"])
    for name in state.keys() - {"python", "numpy", "cpu"}:
        device = torch.device(name)
        module = torch.get_device_module(device)
        if module.is_available() and device.index < module.device_count():
            module.set_rng_state(state[name], device)


def _numpy_state() -> dict[str, Any]:
    """NumPy takes 0.1 ms to give its state, so it is asked again only when the generator's memory has changed."""
    generator = np.random.get_bit_generator()  # type: ignore[attr-defined]
    if type(generator) is np.random.MT19937:
        state = _numpy_state_for(ctypes.string_at(generator.ctypes.state_address, _MT19937_BYTES))
        if not state["has_gauss"]:  # a normal draw that is held back can be used without a change in that memory
            return state
    return np.random.get_state(legacy=False)


@functools.lru_cache(maxsize=1)
def _numpy_state_for(memory: bytes) -> dict[str, Any]:
    return np.random.get_state(legacy=False)


def _devices_in_use() -> list[str]:
    accelerator = torch.accelerator.current_accelerator()
    if accelerator is None:
        return []
    module = torch.get_device_module(accelerator)
    if not getattr(module, "is_initialized", module.is_available)():
        return []
    return [f"{accelerator.type}:{index}" for index in range(module.device_count())]
