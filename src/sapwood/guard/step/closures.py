"""The closure that `optimizer.step` may be given, as the optimizer's pre-hooks see it."""

from collections.abc import Callable
from typing import Any


def when_gradients_exist(
    inspect: Callable[[], None], args: tuple[Any, ...], kwargs: dict[str, Any]
) -> tuple[tuple[Any, ...], dict[str, Any]] | None:
    """For an optimizer's pre-hook: call `inspect` now, or after each run of the closure that the step was given."""
    closure = closure_in(args, kwargs)
    if closure is None:
        inspect()
        return None

    def inspected() -> Any:
        loss = closure()
        inspect()
        return loss

    return with_closure(inspected, args, kwargs)


def closure_in(args: tuple[Any, ...], kwargs: dict[str, Any]) -> Callable[[], Any] | None:
    closure = kwargs.get("closure", args[1] if len(args) > 1 else None)
    return closure if callable(closure) else None


def with_closure(
    closure: Callable[[], Any], args: tuple[Any, ...], kwargs: dict[str, Any]
) -> tuple[tuple[Any, ...], dict[str, Any]]:
    return (args, kwargs | {"closure": closure}) if "closure" in kwargs else ((args[0], closure, *args[2:]), kwargs)
