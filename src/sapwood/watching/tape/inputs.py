"""The tensors that a tape starts from, arranged and named as the loop has them."""

import itertools
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from types import FrameType
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor, nn

from sapwood import _torch, tree
from sapwood._observe.frames import variables_of
from sapwood._observe.sites import is_users
from sapwood.guard.step.discovery import tensors_near
from sapwood.guard.step.inputs import Caption
from sapwood.program.inputs import parameter_names
from sapwood.tree.paths import Path, dotted
from sapwood.tree.walk import Spec, flatten
from sapwood.watching.tape.entries import Entry, Slot, size_of
from sapwood.watching.tape.places import is_stand_in
from sapwood.watching.tape.rows import Loaded

_MOST_LEAVES = 4096
_MOST_OTHER_BYTES = 64 << 20


class Named(NamedTuple):
    """`paths` lead from `values` to each slot's value. `indices` are the dataset's, for each micro-batch."""

    values: dict[str, Any]
    paths: dict[Slot, Path]
    indices: list[list[int]]
    caption: Caption | None = None


class _Variable(NamedTuple):
    name: str
    leaves: list[Any]
    spec: Spec


def named(inputs: dict[Slot, Any], entries: Sequence[Entry], frames: Iterable[FrameType]) -> Named:
    """Each input as part of the variable that holds it, such as the whole batch with its ids, where there is one.

    Any other is named for its place in a loader's batch, or for the parameter that it was passed as.
    """
    result, left = Named({}, {}, []), dict(inputs)
    passed_as = {value: name for name, value in _passed(entries) if isinstance(value, Slot)}
    in_order = [*(slot for entry in entries for slot in entry.inputs if slot in inputs), *inputs]
    batches = list({id(slot.rows.batch): slot.rows.batch for slot in in_order if slot.rows}.values())
    passes = sum(entry.name == "backward" for entry in entries)
    are_in_turn = len({rows.loader for rows in batches}) == 1 or len(batches) <= passes
    if len(batches) > 1 and are_in_turn:  # the loop's variables have only the last of them
        result.values["batches"] = [_filled(rows, ("batches", i), left, result) for i, rows in enumerate(batches)]
    elif not batches and (parts := _micro_batches(entries, left)):
        result.values["batches"] = [{} for _ in parts]
        for position, part in enumerate(parts):
            for slot in part:
                _put(slot, left.pop(slot), passed_as.get(slot), ("batches", position), result)
    known = [rows.indices() for rows in batches]
    result.indices.extend(known if are_in_turn and all(known) else [])

    by_id = {id(original): slot for slot in left if (original := slot.ref()) is not None}
    variables = [v for v in _variables(frames) if any(id(leaf) in by_id for leaf in v.leaves)]
    while variables := [v for v in variables if v.name not in result.values and _score(v, by_id)[0]]:
        name, leaves, spec = max(variables, key=lambda variable: _score(variable, by_id))
        slots = [by_id.pop(id(leaf), None) for leaf in leaves]
        result.paths.update({slot: (name, *path) for slot, path in zip(slots, spec.paths(), strict=True) if slot})
        result.values[name] = spec.unflatten(
            [left.pop(s) if s else leaf for s, leaf in zip(slots, leaves, strict=True)]
        )
    for slot, value in left.items():
        in_batch = slot.rows and "_".join(map(str, ("batch", *slot.rows.batch.spec.paths()[slot.rows.position])))
        _put(slot, value, in_batch or passed_as.get(slot), (), result)
    for name, value in _passed(entries):  # an object that the tape keeps whole, so that its tensors have names too
        if not isinstance(value, Slot | Tensor | nn.Module | tuple | list | dict) and any(tensors_near(name, value)):
            result.values.setdefault(name, value)
    return result if are_in_turn else result._replace(caption=_caption(in_order, result.paths))


def _caption(slots: list[Slot], paths: dict[Slot, Path]) -> Caption:
    """For batches of several loaders side by side: a row's index in each dataset, since any may be the guilty one."""
    first = {id(slot.rows.batch): (dotted(paths[slot]), slot.rows.batch.indices()) for slot in slots[::-1] if slot.rows}

    def caption(_: object, row: int) -> str | None:
        known = [f"{indices[row]} for {name}" for name, indices in sorted(first.values()) if row < len(indices)]
        return f"dataset index {', '.join(known)}" if known else None

    return caption


def _put(slot: Slot, value: Any, name: str | None, within: Path, result: Named) -> None:
    siblings = tree.get(result.values, *within)
    if name is None or name in siblings:
        name = next(each for count in itertools.count() if (each := f"{name or 'tensor'}_{count}") not in siblings)
    siblings[name], result.paths[slot] = value, (*within, name)


def _passed(entries: Sequence[Entry]) -> Iterator[tuple[str, Any]]:
    """What the modules were given, by the names of their parameters, the latest call first."""
    for entry in reversed(entries):
        if (module := entry.called) is not None:
            passed = [*zip(parameter_names(_torch.unwrap(module)), entry.args[1:], strict=False), *entry.kwargs.items()]
            yield from passed
            yield from ((str(key), item) for _, value in passed if type(value) is dict for key, item in value.items())


def _micro_batches(entries: Sequence[Entry], inputs: dict[Slot, Any]) -> list[list[Slot]]:
    """For each of several backward passes, the inputs that only it needs, if those are alike for all of them."""
    used: list[dict[Slot, None]] = [{}]
    for entry in entries:
        used[-1].update(dict.fromkeys(slot for slot in entry.inputs if slot in inputs))
        if entry.name == "backward":
            used.append({})
    uses = Counter(slot for slots in used for slot in slots)
    parts = [[slot for slot in slots if uses[slot] == 1] for slots in used[:-1]]
    kinds = {tuple((inputs[slot].dtype, inputs[slot].ndim) for slot in slots) for slots in parts}
    return parts if len(parts) > 1 and len(kinds) == 1 and parts[0] else []


def _filled(rows: Loaded, start: Path, left: dict[Slot, Any], result: Named) -> Any:
    leaves, spec = rows.leaves, rows.spec
    slots = {slot.rows.position: slot for slot in left if slot.rows and slot.rows.batch is rows}
    result.paths.update({slot: (*start, *spec.paths()[position]) for position, slot in slots.items()})
    return spec.unflatten([left.pop(slots[i]) if i in slots else leaf for i, leaf in enumerate(leaves)])


def _variables(frames: Iterable[FrameType]) -> Iterator[_Variable]:
    for frame in (frame for frame in frames if is_users(frame.f_code) and not is_stand_in(frame.f_code)):
        for name, value in variables_of(frame).items():
            if not name.startswith("_") and len(value if isinstance(value, list | dict) else ()) <= _MOST_LEAVES:
                try:
                    leaves, spec = flatten(value, sort=False)
                except (ValueError, TypeError):  # a container that holds itself, say
                    continue
                if len(leaves) <= _MOST_LEAVES and not any(isinstance(leaf, nn.Module) for leaf in tree.leaves(leaves)):
                    yield _Variable(name, leaves, spec)


def _score(variable: _Variable, by_id: dict[int, Slot]) -> tuple[int, bool, int]:
    """The best variable holds the most inputs, has names for them, and holds the fewest other tensors."""
    others = [leaf for leaf in variable.leaves if isinstance(leaf, Tensor | np.ndarray) and id(leaf) not in by_id]
    held = len({id(leaf) for leaf in variable.leaves} & by_id.keys())
    too_large = sum(map(size_of, others)) > _MOST_OTHER_BYTES
    paths = variable.spec.paths()
    is_batch = all(path and isinstance(path[0], str) for path in paths) and len(others) <= 8
    inner = [(path[0], leaf) for path, leaf in zip(paths, variable.leaves, strict=True) if len(path) > 1]
    unused = {key for key, leaf in inner if isinstance(key, int) and isinstance(leaf, Tensor)}
    is_dataset = bool(unused - {key for key, leaf in inner if id(leaf) in by_id})  # a list of batches, some not in use
    return 0 if too_large or is_dataset else held, is_batch, -len(others)
