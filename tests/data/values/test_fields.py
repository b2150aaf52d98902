from __future__ import annotations

import dataclasses
import enum
import pickle
from dataclasses import InitVar, dataclass
from typing import ClassVar

import pytest

from sapwood.data import DataclassFieldCaster, field


@dataclass(frozen=True, slots=True)
class Clip(DataclassFieldCaster):
    frames: int
    name: str = field(parse=lambda text: text + ".mp4")
    doubled: int = field(parse=lambda text: 2 * int(text), default=0, metadata={"unit": "frames"})
    labels: list[str] | None = field(parse=str.split, default=None)  # noqa: RUF009
    is_cc: bool = "no"
    registry: ClassVar[Undefined] = None  # noqa: F821


def test_fields_are_cast_or_parsed():
    clip = Clip("007", "a", "3", "dog bark")
    assert dataclasses.astuple(clip) == (7, "a.mp4", 6, ["dog", "bark"], False)
    assert Clip(7, "a", 6, ["dog", "bark"]) == clip
    assert Clip(7, "a", labels="").labels is None
    assert dataclasses.fields(Clip)[2].metadata["unit"] == "frames"


def test_replace_parses_only_what_is_new():
    clip = pickle.loads(pickle.dumps(Clip("1", "a", "3")))
    assert type(clip.name) is str
    again = dataclasses.replace(dataclasses.replace(clip, frames="2"))
    assert (again.frames, again.name, again.doubled) == (2, "a.mp4", 6)
    changed = dataclasses.replace(clip, name="b", doubled="4")
    assert (changed.name, changed.doubled) == ("b.mp4", 8)


def test_a_subclass_with_local_types_and_code_of_its_own():
    class Colour(enum.Enum):
        RED = "red"

    @dataclass(frozen=True)
    class Painted(Clip):
        colour: Colour = "red"
        scale: InitVar[int] = 1
        scaled: int = dataclasses.field(init=False)

        def __post_init__(self, scale):
            super().__post_init__()
            object.__setattr__(self, "scaled", self.frames * scale)

    painted = Painted("2", "a", scale=3)
    assert (painted.colour, painted.scaled) == (Colour.RED, 6)
    assert dataclasses.replace(painted, scale=1).name == "a.mp4"


def test_errors_name_the_field():
    with pytest.raises(ValueError, match=r"^Clip.frames: expected an integer, found '3.9'$"):
        Clip("3.9", "a")
    with pytest.raises(ValueError, match=r"Clip.doubled: the field's parser failed on 'x' with ValueError") as caught:
        Clip(1, "a", "x")
    assert "invalid literal" in str(caught.value.__cause__)


@pytest.mark.parametrize("result", ["5", ["5"], (5,), [3.9], None])
def test_a_parsers_result_is_checked_and_not_converted(result):
    @dataclass
    class Row(DataclassFieldCaster):
        sizes: list[int] = field(parse=lambda text: result)  # noqa: RUF009

    with pytest.raises(ValueError, match=r"Row.sizes: expected list\[int\] from the field's parser, but for 'x' it"):
        Row("x")
