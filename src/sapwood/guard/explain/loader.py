"""An exception from a data loader, whose message does not say which sample it is about."""

import traceback
from collections import Counter
from collections.abc import Mapping
from typing import Any

import numpy as np
from torch import Tensor
from torch.utils.data import Subset, default_collate

from sapwood import _random, _signals, _torch
from sapwood._observe.sites import Site, is_users
from sapwood._text import listed, printable
from sapwood.guard.explain.everyday import EverydayExplainer
from sapwood.guard.explain.inquiry import Inquiry
from sapwood.guard.report import errors
from sapwood.guard.report.diagnosis import Diagnosis
from sapwood.tree.paths import dotted

_MOST_NAMED = 3
_MOST_INDICES = 32
"""So many of a batch's indices are listed when no sample can be singled out."""
_AGAIN = "the batch's samples were loaded again, one at a time, in the main process"


class LoaderExplainer(EverydayExplainer):
    """Names the sample that raised, or that differs from the others of a batch which could not be collated.

    A worker's frames are lost with its exception. The main process knows which indices it sent, and loads those again.
    That costs a healthy batch nothing, and is the same under fork and spawn.
    """

    def recognises(self, error: BaseException) -> bool:
        if not isinstance(error, Exception) or _torch.failed_fetch(error) is None:
            return False
        return not _signals.came_from_a_handler(error)  # which has only happened to interrupt a sample

    def diagnose(self, inquiry: Inquiry, error: BaseException) -> Diagnosis | None:
        fetch = _torch.failed_fetch(error)
        assert fetch is not None
        if fetch.raising:
            return _raised(fetch, fetch.raising[0], error, is_again=False)
        if fetch.samples is not None:
            return _differing(fetch, fetch.samples, is_again=False) or _whole_batch(fetch, "it could not be collated")
        if not fetch.indices:
            return None
        with _random.kept():
            return _loaded_again(fetch, fetch.indices, error)


def _loaded_again(fetch: _torch.FailedFetch, indices: list[Any], error: BaseException) -> Diagnosis | None:
    samples = []
    for index in indices:
        try:
            samples.append(fetch.dataset[index])
        except Exception as again:
            if _signals.came_from_a_handler(again):
                raise
            if _is_same(again, error, is_in_worker=fetch.is_in_worker):
                return _raised(fetch, index, again, is_again=True)
            return _whole_batch(fetch, f"in the main process the dataset raises another error, {errors.summary(again)}")
    try:
        fetch.collate(list(samples) if fetch.is_batched else samples[0])
    except Exception as again:
        if _signals.came_from_a_handler(again):
            raise
        return _differing(fetch, samples, is_again=True) or _whole_batch(fetch, "it could not be collated")
    return _whole_batch(fetch, "the error did not recur when its samples were loaded in the main process")


def _is_same(again: Exception, live: BaseException, *, is_in_worker: bool) -> bool:
    """Tell whether the live exception is like this one. That of a worker has the worker's traceback as its text."""
    if not is_in_worker:
        return type(again) is type(live)
    frame, line = list(traceback.walk_tb(again.__traceback__))[-1]
    return type(again).__name__ in str(live) and f"line {line}, in {frame.f_code.co_name}" in str(live)


def _raised(fetch: _torch.FailedFetch, index: Any, error: BaseException, *, is_again: bool) -> Diagnosis:
    return Diagnosis(
        origin=f"the sample at {_index(fetch.dataset, index)}",
        site=_line_in_dataset(error),
        because=f"loading it raises {errors.summary(error)}",
        seen=[(_AGAIN, None)] if is_again else [],
        indices=_whole_numbers([index]),
    )


def _line_in_dataset(error: BaseException) -> Site | None:
    """Find the innermost line of the script's own that ran while a sample was being loaded."""
    site = None
    for frame, line in traceback.walk_tb(error.__traceback__):
        code = frame.f_code
        is_loading = site is not None or code.co_name.startswith("__getitem")
        if is_loading and is_users(code) and "-packages" not in code.co_filename:
            site = Site("input", "", code.co_filename, line)
    return site


def _differing(fetch: _torch.FailedFetch, samples: list[Any], *, is_again: bool) -> Diagnosis | None:
    """Find the first field in which the samples differ, and those that are not like most."""
    forms = [_form(sample) for sample in samples]
    fields = dict.fromkeys(field for form in forms for field in form)
    # A collate_fn that pads lets shapes differ, so a field whose type differs comes first.
    for field in sorted(fields, key=lambda each: all(form.get(each, "").startswith("[") for form in forms)):
        column = [form.get(field, "missing") for form in forms]
        (usual, count), *others = Counter(column).most_common()
        if not others:
            continue
        odd = [position for position, form in enumerate(column) if form != usual]
        is_varied = count <= len(samples) / 2
        shown = list(range(len(samples)) if is_varied else odd)[:_MOST_NAMED]
        lines = [f"{_place(fetch, position)}: {field} is {column[position]}" for position in shown]
        seen = [(_AGAIN, None)] if is_again else []
        if is_varied and fetch.collate is not default_collate:  # one of the script's own may be there to pad them
            continue
        if is_varied:
            because = f"{field} differs between samples: these {len(samples)} have {len(others) + 1} shapes or types"
            fix = None
            if all(form.startswith(("[", "a list")) for form in column):
                fix = "bring the samples to one size in the dataset, or pad them in a collate_fn"
            return Diagnosis("the samples of this batch", None, because, seen, fix, samples=lines)
        because = f"{field} is {column[odd[0]]} in it, and {usual} in {count} of the batch's {len(samples)} samples"
        indices = None if fetch.indices is None else _whole_numbers([fetch.indices[position] for position in odd])
        origin = f"the sample at {_place(fetch, odd[0])}"
        return Diagnosis(origin, None, because, seen, samples=lines if len(odd) > 1 else (), indices=indices)
    return None


def _form(sample: Any) -> dict[str, str]:
    """Describe each field of a sample by what must be the same in a batch: its shape, its length or its type."""
    form = {}
    for path, leaf in _parts_of((), sample):
        field = f"field {dotted(path)}" if path else "the data"
        if isinstance(leaf, Tensor | np.ndarray):
            form[field] = str(list(leaf.shape))
        elif isinstance(leaf, list):
            form[field] = f"a list of {len(leaf)}"
        elif isinstance(leaf, int | float | np.number):
            form[field] = "a number"
        else:
            form[field] = "None" if leaf is None else f"a {type(leaf).__name__}"
    return form


def _parts_of(path: tuple[Any, ...], value: Any) -> list[tuple[tuple[Any, ...], Any]]:
    """List the parts of a sample. A list is a part too, since its length counts, and so is None."""
    if isinstance(value, Mapping):
        return [field for key, item in value.items() for field in _parts_of((*path, key), item)]
    if not isinstance(value, tuple | list):
        return [(path, value)]
    parts = [field for position, item in enumerate(value) for field in _parts_of((*path, position), item)]
    return [(path, value), *parts] if isinstance(value, list) else parts


def _whole_batch(fetch: _torch.FailedFetch, because: str) -> Diagnosis | None:
    if not fetch.indices:
        return None
    indices = listed(fetch.indices, _MOST_INDICES, _spelled)
    seen = [(f"its indices in {_name(fetch.dataset)} are {indices}", None)]
    return Diagnosis("this batch, in which no one sample stands out", None, because, seen)


def _place(fetch: _torch.FailedFetch, position: int) -> str:
    if fetch.indices is None:
        return f"position {position} of the batch"
    return _index(fetch.dataset, fetch.indices[position])


def _index(dataset: Any, index: Any) -> str:
    """Name a sample by its index, and behind a `Subset` also by that in the whole dataset."""
    text = f"index {_spelled(index)} of {_name(dataset)}"
    if not isinstance(dataset, Subset) or not isinstance(index, int):
        return text
    while isinstance(dataset, Subset):
        dataset, index = dataset.dataset, int(dataset.indices[index])
    return f"{text}, which is index {index} of {_name(dataset)}"


def _name(dataset: Any) -> str:
    return f"the {type(dataset).__name__} dataset"


def _spelled(index: Any) -> str:
    return printable(str(index), 80)


def _whole_numbers(indices: list[Any]) -> list[int] | None:
    return [int(index) for index in indices] if all(isinstance(i, int | np.integer) for i in indices) else None
