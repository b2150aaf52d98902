"""The random state of Python, NumPy and torch, on every device in use."""

import ctypes
import functools
import random
from collections.abc import Callable
from typing import Any

import numpy as np
import torch

RandomState = dict[str, Any]

_TWISTER_BYTES = 625 * 4  # a Mersenne Twister's 624 words and its position


def capture() -> RandomState:
    """The state of every global generator. Cheap enough for each step, and it wakes no idle accelerator."""
    state = {"python": _python_state(), "numpy": _numpy_state(), "cpu": torch.default_generator.get_state()}
    if (accelerator := _accelerator()) is not None:
        module = torch.get_device_module(accelerator)
        for index in range(module.device_count()) if getattr(module, "is_initialized", module.is_available)() else ():
            state[f"{accelerator.type}:{index}"] = module.get_rng_state(torch.device(accelerator.type, index))
    return state


def restore(state: RandomState) -> None:
    """Put back what `capture` gave. The state of a device that this machine lacks is passed over."""
    version, words, gauss = state["python"]
    random.setstate((version, tuple(words), gauss))
    np.random.set_state(state["numpy"])
    _twister.cache_clear()
    torch.set_rng_state(state["cpu"])
    for name in state.keys() - {"python", "numpy", "cpu"}:
        device = torch.device(name)
        module = torch.get_device_module(device)
        if module.is_available() and device.index < module.device_count():
            module.set_rng_state(state[name], device)


class _Twister:
    """A generator's state, asked for again only when its memory has changed. Most steps draw from torch alone, and
    asking Python and NumPy for 625 words each would be a sixth of the guard's cost on a small model.
    """

    def __init__(self, address: int, ask: Callable[[], Any]) -> None:
        self._memory, self._ask = (ctypes.c_char * _TWISTER_BYTES).from_address(address), ask
        self._seen, self._state = b"", None

    def state(self) -> Any:
        if (now := self._memory.raw) != self._seen:
            self._state, self._seen = self._ask(), now
        return self._state


@functools.lru_cache(maxsize=2)  # which also keeps each generator, and so its memory, alive
def _twister(generator: Any) -> _Twister:
    if isinstance(generator, random.Random):  # CPython keeps the words right after the object's header
        return _Twister(id(generator) + object.__basicsize__, generator.getstate)
    return _Twister(generator.ctypes.state_address, functools.partial(np.random.get_state, legacy=False))


def _python_state() -> tuple[Any, ...]:
    generator = random.getstate.__self__  # type: ignore[attr-defined]
    return *_twister(generator).state()[:2], generator.gauss_next


def _numpy_state() -> dict[str, Any]:
    generator = np.random.get_bit_generator()  # type: ignore[attr-defined]
    if type(generator) is np.random.MT19937:
        state: dict[str, Any] = _twister(generator).state()
        if not state["has_gauss"]:  # a normal draw that is held back can be used with no change in that memory
            return state
    return np.random.get_state(legacy=False)


_accelerator = functools.cache(torch.accelerator.current_accelerator)
