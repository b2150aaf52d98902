import enum
import math
import re
import subprocess
import sys
import typing
import uuid
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from datetime import UTC, date, datetime, time, timedelta
from decimal import Decimal
from fractions import Fraction
from pathlib import Path
from typing import Annotated, Any, Literal, NamedTuple, NewType

import numpy as np
import pydantic
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from sapwood.data import cast


class Split(enum.Enum):
    TRAIN = "train"
    UNKNOWN = "NA"


class Level(enum.IntEnum):
    LOW = 1
    HIGH = 2


class Size(NamedTuple):
    height: int
    width: int = 0


@dataclass
class Box:
    size: Size
    visible: bool


class Price(typing.TypedDict):
    amount: "Decimal"
    count: typing.NotRequired[int]


GOOD = [
    *[(text, int, 7) for text in ("007", "7.0", " +7 ", "0.7e1", 7.0, np.int8(7), torch.tensor(7), Decimal(7))],
    ("9007199254740993.0", int, 2**53 + 1),
    (".5", float, 0.5),
    ("-inf", float, -math.inf),
    (3, float, 3.0),
    *[(text, str, text) for text in (" 007 ", "", "NA")],
    (Path("a"), str, "a"),
    *[(text, bool, True) for text in ("TRUE", "Yes", "1", " true", 1, np.True_)],
    *[(text, bool, False) for text in ("False", "NO", "0", 0)],
    *[(text, int | None, None) for text in ("", " ", "NA", "n/a", "None", "NaN", None, math.nan)],
    ("NA", str | None, "NA"),
    ("nan", float | None, math.nan),
    ("NA", Split | None, Split.UNKNOWN),
    ("1.5", int | float, 1.5),
    (2.0, int | float, 2.0),
    ("x", int | str, "x"),
    *[(text, Split, Split.TRAIN) for text in ("train", "TRAIN", " Train", Split.TRAIN)],
    *[(text, Level, Level.HIGH) for text in ("2", "2.0", "high", 2)],
    ("3", re.RegexFlag, re.RegexFlag(3)),
    ("2", Literal[1, 2], 2),
    ("1", Literal[1, "1"], "1"),
    ("", Literal["a", None], None),
    ("a/b", Path, Path("a/b")),
    ("30000/1001", Fraction, Fraction(30000, 1001)),
    (0.1, Fraction, Fraction(1, 10)),
    ("1.10", Decimal, Decimal("1.10")),
    ("2020-04-03 00:00:00", date, date(2020, 4, 3)),
    ("2020-04-03T01:02:03Z", datetime, datetime(2020, 4, 3, 1, 2, 3, tzinfo=UTC)),
    (np.datetime64("2020-04-03T00:00:00", "ns"), date, date(2020, 4, 3)),
    ("9:30", time, time(9, 30)),
    *[
        (text, timedelta, timedelta(seconds=62.5))
        for text in ("00:01:02.50", "0:01:02,5", "01:02.5", "62.5", "PT1M2.5S", "0 days 00:01:02.500000000", 62.5)
    ],
    (np.timedelta64(10**9, "ns"), timedelta, timedelta(seconds=1)),
    ("-00:00:01", timedelta, timedelta(seconds=-1)),
    ("100:00:00", timedelta, timedelta(hours=100)),
    *[(text, list[int], [1, 2]) for text in ("[1, 2]", " (1, '2')", ["1", "2.0"], np.array([1, 2]))],
    ('[true, "no"]', list[bool], [True, False]),
    ("""["it's", 'a" "b']""", Sequence[str], ["it's", 'a" "b']),
    ("[1, null]", tuple[str, int | None], ("1", None)),
    ("[1, 1]", frozenset[float], frozenset({1.0})),
    ("[1, 'a']", list, [1, "a"]),
    ('{"1": ["a"]}', Mapping[int, list[Path]], {1: [Path("a")]}),
    ('{"size": ["4"], "visible": "no"}', Box, Box(Size(4), False)),
    ("[2.50, 1e3, -0, 0.10000000000000000001]", list[str], ["2.50", "1e3", "-0", "0.10000000000000000001"]),
    ("('é', 1_0, 0x10,\n+2.50)", list[str], ["é", "1_0", "0x10", "+2.50"]),
    ("[[2.50], [1e-400]]", list[list[Decimal] | None], [[Decimal("2.50")], [Decimal("1e-400")]]),
    ("{1.10: (2.50, 2.50)}", dict[str, tuple[Decimal, Any]], {"1.10": (Decimal("2.50"), 2.5)}),
    ("[9007199254740993.0]", list[int], [2**53 + 1]),
    ("[1.10, 1.10]", tuple[Path, Literal["1.1", "1.10"]], (Path("1.10"), "1.10")),
    ("[2.50, 'a', 1]", list[str | float], [2.5, "a", "1"]),
    ("[1, 2, [4, 5]]", tuple[Literal["1", 1], Level, Size], (1, Level.HIGH, Size(4, 5))),
    ('{"a": [1.50, {"b": [2]}]}', dict, {"a": [1.5, {"b": [2]}]}),
    ("[nan, -inf, None]", list[float | None], [math.nan, -math.inf, None]),
    ("[nan, 1.0]", list[int | None], [None, 1]),
    ('{"amount": 2.50}', Price, {"amount": Decimal("2.50")}),
    ("[{'amount': 1, 'count': '07'}]", list[Price], [{"amount": Decimal(1), "count": 7}]),
    ("5", NewType("Id", int), 5),
    ("5", Annotated[int, "frames"], 5),
    ("5", Annotated[int, pydantic.Field(gt=0)], 5),
    ("5", np.float32, np.float32(5)),
    ("5", Any, "5"),
    ("0" * 32, uuid.UUID, uuid.UUID(int=0)),
    ("['low']", "Optional[list[Level]]", [Level.LOW]),
    ("['low']", typing.List["Level"], [Level.LOW]),  # noqa: UP006
]


@pytest.mark.parametrize(("value", "annotation", "expected"), GOOD)
def test_values(value, annotation, expected):
    assert repr(cast(value, annotation)) == repr(expected)
    assert repr(cast(expected, annotation)) == repr(expected)


@pytest.mark.parametrize(
    ("value", "annotation", "message"),
    [
        *[(v, int, "expected an integer") for v in ("3.9", 3.9, "1,234", "inf", "nan", "1e999999999", None, "0x10")],
        ("1.0000000000000000001", int, "an integer"),
        ("", int, "expected an integer, found an empty value"),
        ("\x1b[2J" + "x" * 999, int, r"found '\\x1b\[2Jx{50}\.\.\.'$"),
        ("1e999", float, "expected a number"),
        ("1e40", np.float32, "expected a number, found '1e40'"),
        *[(v, bool, "expected true/false, yes/no or 1/0") for v in ("t", "on", "2", 2, "", "1.0", None)],
        (None, str, "expected text, found None"),
        ("x", int | None, "expected an integer, found 'x'"),
        ("x", int | float, "expected int or float"),
        ("test", Split, "expected one of 'train', 'NA', found 'test'"),
        ("3", Literal[1, 2], "expected one of 1, 2"),
        ("", Path, "expected a path"),
        *[(v, Fraction, "a fraction") for v in ("1/0", "1e999999999")],
        *[(v, date, "a date such as") for v in ("03/04/2020", "43904", "2020-04-03 10:00", 5)],
        *[(v, timedelta, "a duration") for v in ("01:02", "00:61:00", "00:00:01:12", "Pause")],
        ("[1, [2, 3.9]]", tuple[int, list[int]], r"at \[1\], at \[1\], expected an integer, found 3.9"),
        ("[1]", tuple[int, int], "expected 2 items"),
        *[(v, list[str], "expected a list") for v in ("abc", "'abc'", "['a' 'b']", "[" * 9999, "{'a': 1}", "[exit()]")],
        ("[3.0000000000000001]", list[int], "expected an integer, found 3.0000000000000001"),
        ("[1e999]", list[float], "expected a number, found 1e999"),
        *[(v, dict, "expected each key once, found 'a' again") for v in ('{"a": 1, "a": 2}', "{0: {'a': 1, 'a': 2}}")],
        ("{**other}", dict, "expected a dict"),
        *[(v, Price, r"keys of Price \(amount, count\)") for v in ("{}", '{"amount": 1, "tax": 2}', "[1]")],
        ("[1]", dict, "expected a dict"),
        ('{"1": 1, "01": 2}', dict[int, int], "keys that differ"),
        ('{"depth": 1}', Size, r"the fields of Size \(height, width\)"),
        ("0", Annotated[int, pydantic.Field(gt=0)], "greater than 0"),
        ("cpu", torch.device, r"no cast to this type, so use field\(parse=...\)"),
    ],
)
def test_refusals(value, annotation, message):
    with pytest.raises(ValueError, match=message):
        cast(value, annotation)


@given(st.one_of(st.integers(), st.floats(), st.booleans(), st.fractions(), st.dates(), st.timedeltas()))
def test_what_python_prints_casts_back(value):
    assert repr(cast(str(value), type(value))) == repr(value)


def test_a_string_annotation_sees_local_names():
    class Colour(enum.Enum):
        RED = 1

    assert cast("red", "Colour | None") is Colour.RED
    with pytest.raises(TypeError, match="cannot resolve the annotation 'Color'"):
        cast("red", "Color")


def test_the_common_types_do_not_import_pydantic():
    code = "import sys, sapwood.data as d; d.cast('[1]', 'list[int]'); sys.exit('pydantic' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0
