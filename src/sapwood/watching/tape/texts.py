"""Decodes a row's tokens, with a tokenizer that the script has at hand."""

import sys
from collections.abc import Iterable
from types import FrameType
from typing import Any

from torch import Tensor

from sapwood import tree
from sapwood._observe.frames import variables_of
from sapwood._observe.sites import is_sapwoods
from sapwood.guard.step.discovery import attributes
from sapwood.guard.step.inputs import Arguments, Caption

_CLASSES = (("transformers.tokenization_utils_base", "PreTrainedTokenizerBase"), ("tokenizers", "Tokenizer"))
"""They are looked up among the loaded modules, since a script with a tokenizer has imported its package."""


def text_caption(frames: Iterable[FrameType]) -> Caption | None:
    """Make a caption from the one tokenizer among the frames' variables and their attributes.

    With several, it is not known whose tokens a batch holds, and there is no caption.
    """
    loaded = (getattr(sys.modules.get(module), name, None) for module, name in _CLASSES)
    kinds = [kind for kind in loaded if isinstance(kind, type)]
    if not kinds:
        return None
    near = [value for frame in frames if not is_sapwoods(frame.f_code) for value in variables_of(frame).values()]
    near += [attribute for value in near for attribute in attributes(value).values()]
    for kind in kinds:  # a tokenizer of the first kind holds one of the second
        found = {id(value): value for value in near if issubclass(type(value), kind)}
        if found:
            return _decoding(*found.values()) if len(found) == 1 else None
    return None


def _decoding(tokenizer: Any) -> Caption:
    def caption(arguments: Arguments, row: int) -> str | None:
        columns = [leaf for path, leaf in tree.items(arguments) if path[-1] == "input_ids" and isinstance(leaf, Tensor)]
        if not columns or columns[0].dim() != 2 or row >= len(columns[0]):
            return None
        if not all(column.equal(columns[0]) for column in columns):  # such as several micro-batches
            return None
        try:
            return repr(tokenizer.decode(columns[0][row].tolist(), skip_special_tokens=True))
        except (ValueError, TypeError, IndexError, KeyError, OverflowError):  # a token out of range may be the fault
            return None

    return caption
