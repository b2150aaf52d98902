"""What a torch function does, as far as a tape cares, told from its name."""

import re
from typing import Any, Literal, NamedTuple

from torch import Tensor

from sapwood._observe.calls import tensors_in

Effect = Literal["none", "escape", "write", "set", "backward", "index", "pure"]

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


class Function(NamedTuple):
    effect: Effect
    name: str
    draws: bool = False
    keeps_rows: bool = False

    @classmethod
    def of(cls, function: Any) -> "Function":
        name = getattr(function, "__name__", "")
        if name in ("__get__", "__set__", "__delete__"):
            attribute = getattr(function.__self__, "__name__", "")
            if name == "__get__":
                return cls("none" if attribute in _NO_TENSORS else "pure", attribute)
            return cls("write" if attribute == "data" else "set", attribute)
        module = getattr(function, "__module__", None)
        effects: dict[Effect, Any] = {
            "none": name in _NO_TENSORS,
            "escape": name in _ESCAPES,
            "backward": name == "backward" or (name == "grad" and module == "torch.autograd"),
            "set": name in _SETS,
            "write": _WRITES.fullmatch(name),
            "index": name == "__getitem__",
            "pure": True,
        }
        effect = next(effect for effect, applies in effects.items() if applies)
        return cls(effect, name, bool(_DRAWS.search(name)), name.strip("_").replace("truediv", "div") in _KEEPS_ROWS)

    def written(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[Tensor]:
        if self.effect in ("write", "set") or kwargs.get("inplace"):
            return list(tensors_in(args[0] if args else next(iter(kwargs.values()), None)))
        return list(tensors_in(kwargs["out"])) if "out" in kwargs else []


def takes_all_rows(index: Any) -> bool:
    """Whether `tensor[index]` has every entry along the first dimension, in order."""
    first = index[0] if type(index) is tuple and index else index
    is_whole = isinstance(first, slice) and all(bound is None for bound in (first.start, first.stop, first.step))
    return is_whole or first is None or first is ...
