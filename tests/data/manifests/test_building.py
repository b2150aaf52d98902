"""However a row is made, it is what its constructor would give."""

import dataclasses
import pickle
from dataclasses import InitVar, dataclass
from typing import Generic, TypeVar

import pydantic
import pytest

from sapwood.data import DataclassFieldCaster, ManifestError, field, read_csv

T = TypeVar("T")


@dataclass(frozen=True)
class Frozen:
    name: str
    size: int


@dataclass(frozen=True, slots=True, weakref_slot=True)
class Slotted:
    name: str
    size: int
    kind: str = dataclasses.field(default="clip", init=False)


@dataclass(frozen=True)
class OnSlots(Slotted):
    kind: str = "video"
    tags: list[str] = dataclasses.field(default_factory=list)


@dataclass(frozen=True, kw_only=True)
class WithDefaults:
    name: str
    tags: list[str] = dataclasses.field(default_factory=list)
    size: int


@dataclass(frozen=True)
class Derived(Frozen):
    area: int = dataclasses.field(init=False)

    def __post_init__(self):
        object.__setattr__(self, "area", self.square())

    def square(self):
        return self.size**2


@dataclass(frozen=True)
class OwnInit(Frozen):
    def __init__(self, name, size):
        super().__init__(name, -size)


@dataclass(frozen=True)
class OwnNew(Frozen):
    def __new__(cls, name=None, size=None):
        row = super().__new__(cls)
        vars(row)["marked"] = True
        return row


@dataclass(frozen=True)
class WithInitVar:
    name: str
    size: InitVar[int]

    def __post_init__(self, size):
        object.__setattr__(self, "name", self.name * size)


class Doubling:
    def __get__(self, row, cls):
        return 0 if row is None else vars(row)["size"]

    def __set__(self, row, value):
        vars(row)["size"] = 2 * value


@dataclass(frozen=True)
class WithDescriptor:
    name: str
    size: int = Doubling()


@dataclass(frozen=True)
class Parametrised(Generic[T]):
    name: T
    size: int


@pydantic.dataclasses.dataclass(frozen=True, config={"str_to_upper": True})
class Validated:
    name: str
    size: int


@dataclass(frozen=True)
class Casting(DataclassFieldCaster):
    size: int
    name: str = field(parse=lambda text: text + "!")


@dataclass(frozen=True)
class CastingADefault(Casting):
    rate: float = "2"


@dataclass(frozen=True)
class CastingAndMore(Casting):
    def __post_init__(self):
        super().__post_init__()
        object.__setattr__(self, "size", self.size + 1)


@dataclass
class Watching(DataclassFieldCaster):
    name: str
    size: int

    def __setattr__(self, name, value):
        super().__setattr__(name, value * 2)


PLAIN = [Frozen, Slotted, OnSlots, WithDefaults, Parametrised, Casting, CastingADefault]
WITH_CODE = [Derived, OwnInit, OwnNew, WithInitVar, WithDescriptor, Validated, CastingAndMore, Watching]


@pytest.fixture
def path(tmp_path):
    (tmp_path / "rows.csv").write_text("name,size\na,2\nb,3\n")
    return tmp_path / "rows.csv"


@pytest.mark.parametrize("row_type", PLAIN + WITH_CODE)
def test_rows_are_what_the_constructor_gives(path, row_type):
    rows, expected = read_csv(path, row_type), [row_type(name="a", size=2), row_type(name="b", size=3)]
    assert rows == expected
    assert repr([getattr(row, "__dict__", 0) for row in rows]) == repr([getattr(r, "__dict__", 0) for r in expected])
    assert pickle.loads(pickle.dumps(rows)) == expected


def test_rows_are_frozen_and_share_no_default(path):
    first, second = read_csv(path, WithDefaults)
    assert first.tags is not second.tags
    with pytest.raises(dataclasses.FrozenInstanceError):
        first.size = 0


def test_a_frozen_row_that_refuses_itself_is_reported_with_its_line(path):
    @dataclass(frozen=True)
    class Small(Frozen):
        def __post_init__(self):
            if self.size > 2:
                raise ValueError("too large")

    with pytest.raises(ManifestError, match="line 3: Small refused the row with ValueError: too large"):
        read_csv(path, Small)
