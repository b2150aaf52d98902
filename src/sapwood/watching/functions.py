"""Tells from a torch function's name what it does, as far as a tape cares."""

import re
from typing import Any, Literal, NamedTuple

from torch import Tensor

from sapwood._observe.calls import tensors_in

Effect = Literal["none", "escape", "write", "set", "backward", "index", "pure"]
"""It gives no tensor; gives a Python value; writes a tensor; sets its attribute; or else only reads and makes some."""

_ESCAPES = {"item", "tolist", "numpy", "__array__", "__bool__", "__float__", "__int__"}
_NO_TENSORS = {"shape", "dtype", "device", "ndim", "requires_grad", "is_leaf", "grad_fn", "size", "dim", "numel"}
_NO_TENSORS |= {"__repr__", "__format__", "__len__", "__hash__", "__reduce_ex__", "__deepcopy__", "__setstate__"}
_NO_TENSORS |= {"_set_grad_enabled", "_record_function_enter_new", "_record_function_exit", "share_memory_"}
_SETS = {"requires_grad_", "retain_grad", "register_hook"}
_WRITES = re.compile(r".*[^_]_|__i(add|sub|mul|truediv|div|floordiv|mod|pow|and|or|xor|matmul|[lr]shift)__|__setitem__")
_DRAWS = re.compile(
    r"rand|normal|bernoulli|multinomial|dropout|uniform|exponential|poisson|gumbel|rrelu|gamma|dirichlet|binomial"
    r"|cauchy|geometric|attention|lowrank"
)
_KEEPS_ROWS = {"to", "cuda", "cpu", "pin_memory", "contiguous", "clone", "detach", "float", "half", "bfloat16", "long"}
_KEEPS_ROWS |= {"double", "type", "view", "reshape", "flatten", "squeeze", "unsqueeze", "add", "sub", "mul", "div"}
"""After these, a result with as many rows as the first argument has the same samples, in the same order."""


class Function(NamedTuple):
    """What the recorder needs to know of one torch function."""

    effect: Effect
    name: str
    draws: bool = False
    keeps_rows: bool = False

    @classmethod
    def of(cls, function: Any) -> "Function":
        name = getattr(function, "__name__", "")
        if name in ("__get__", "__set__", "__delete__"):
            attribute = getattr(function.__self__, "__name__", "")
            return cls(_effect_of_access(name, attribute), attribute)
        operation = name.strip("_").replace("truediv", "div")
        return cls(
            effect=_effect_of_call(name, getattr(function, "__module__", None)),
            name=name,
            draws=bool(_DRAWS.search(name)),
            keeps_rows=operation in _KEEPS_ROWS,
        )

    def written(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[Tensor]:
        """Give the tensors that a call with these arguments writes to."""
        if self.effect in ("write", "set") or kwargs.get("inplace"):
            # The functions of `nn.init` hand their tensor on by keyword.
            first = args[0] if args else next(iter(kwargs.values()), None)
            return list(tensors_in(first))
        if "out" in kwargs:
            return list(tensors_in(kwargs["out"]))
        return []


def takes_all_rows(index: Any) -> bool:
    """Whether `tensor[index]` has every entry along the first dimension, in order."""
    first = index[0] if type(index) is tuple and index else index
    if isinstance(first, slice):
        return first.start is None and first.stop is None and first.step is None
    return first is None or first is ...


def _effect_of_access(method: str, attribute: str) -> Effect:
    """Give the effect of reading, setting or deleting a tensor's attribute."""
    if method == "__get__":
        return "none" if attribute in _NO_TENSORS else "pure"
    return "write" if attribute == "data" else "set"


def _effect_of_call(name: str, module: str | None) -> Effect:
    if name in _NO_TENSORS:
        return "none"
    if name in _ESCAPES:
        return "escape"
    if name == "backward" or (name == "grad" and module == "torch.autograd"):
        return "backward"
    if name in _SETS:
        return "set"
    if _WRITES.fullmatch(name):
        return "write"
    if name == "__getitem__":
        return "index"
    return "pure"
