import csv
import dataclasses
import enum
import gzip
import math
from dataclasses import dataclass, make_dataclass
from datetime import UTC, date, datetime, timedelta
from decimal import Decimal
from fractions import Fraction
from pathlib import Path
from typing import Literal

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from sapwood.data import DataclassFieldCaster, ManifestError, field, read_csv, write_csv


class Kind(enum.Enum):
    PLUS = "+"
    ONE = 1
    PAIR = (1, 2)
    EMPTY = ""


PIECES = [*"'\"=+-@,;|# \t\r\n\0\ufeff\x85\\1a", "NA", "c0", "c1", "sep=", "1,234"]
TEXT = st.lists(st.sampled_from(PIECES), max_size=4).map("".join) | st.text(max_size=5)
VALUES = {
    str: TEXT,
    int: st.integers(),
    float: st.floats(),
    bool: st.booleans(),
    Kind: st.sampled_from(Kind),
    Literal["", "=a", 3]: st.sampled_from(["", "=a", 3]),
    Path: TEXT.map(Path),
    Fraction: st.fractions(),
    Decimal: st.decimals(allow_nan=False),
    date: st.dates(),
    datetime: st.datetimes(timezones=st.sampled_from([None, UTC])).map(lambda moment: moment.replace(fold=0)),
    timedelta: st.timedeltas(),
    list[str | None]: st.lists(TEXT | st.none(), max_size=2),
    tuple[float, Kind, date]: st.tuples(st.floats(), st.sampled_from(Kind), st.dates()),
    dict[tuple[int, ...], list[timedelta]]: st.dictionaries(st.tuples(st.integers()), st.lists(st.timedeltas())),
    dict: st.dictionaries(st.integers(), st.tuples(TEXT), max_size=2),
}


@pytest.mark.parametrize("types", [[str], list(VALUES)], ids=["text", "all types"])
@settings(max_examples=150)
@given(data=st.data(), safe=st.booleans(), suffix=st.sampled_from(["csv", "tsv", "csv.gz"]))
def test_whatever_is_written_reads_back(types, data, safe, suffix):
    columns = data.draw(st.lists(st.tuples(st.sampled_from(types), st.booleans()), min_size=1, max_size=3))
    row_type = make_dataclass(
        "Row", [(f"c{i}", t | None if optional else t) for i, (t, optional) in enumerate(columns)]
    )
    cells = [st.none() | VALUES[t] if optional else VALUES[t] for t, optional in columns]
    rows = data.draw(st.lists(st.builds(row_type, *cells), max_size=4))
    write_csv(f"memory://rows.{suffix}", iter(rows), row_type=row_type, spreadsheet_safe=safe)
    assert repr(read_csv(f"memory://rows.{suffix}", row_type)) == repr(rows)


@dataclass
class Note:
    text: str
    score: float = -1.5


def cells(path):
    with open(path, newline="", encoding="utf-8") as file:
        return list(csv.reader(file))


FORMULAS = ["=1+1", "+A1", "-2+3", "@SUM(A1)", "\t=1", "\r=1", " =1", "-cmd|' /C calc'!A0", "-SUM(A1)", "\uff1d1"]
HARMLESS = ["-4gqARaEJE", "--4gq_-x", "-4gq_000030.mp4", "-5", "+1.5e3", "-", "'tis", "'", "'-4gq", "a=1"]


def test_only_formulas_are_escaped(tmp_path):
    path, notes = tmp_path / "notes.csv", [Note(text) for text in FORMULAS + HARMLESS]
    write_csv(path, notes)
    assert cells(path)[1:] == [["'" + text, "-1.5"] for text in FORMULAS] + [[text, "-1.5"] for text in HARMLESS]
    assert read_csv(path, Note) == notes
    write_csv(path, notes, spreadsheet_safe=False)
    assert [row[0] for row in cells(path)[1:]] == FORMULAS + HARMLESS


def test_the_file_is_ordinary(tmp_path):
    row_type = make_dataclass("Row", [("id", str), ("at", timedelta), ("tags", list[str]), ("n", int | None)])
    write_csv(tmp_path / "new/rows.csv.gz", [row_type("é", timedelta(seconds=62.5), ["a"], None)])
    text = gzip.decompress((tmp_path / "new/rows.csv.gz").read_bytes()).decode()
    assert text == 'id,at,tags,n\né,00:01:02.5,"[""a""]",\n'


def test_values_of_a_near_type(tmp_path):
    notes = [Note(np.str_("a"), np.float32(0.1)), Note("b", 3), Note("c", np.float64(-math.inf))]
    write_csv(tmp_path / "notes.csv", notes)
    assert read_csv(tmp_path / "notes.csv", Note) == notes


def test_fields_with_parsers(tmp_path):
    @dataclass
    class Segment(DataclassFieldCaster):
        labels: list[str] = field(parse=lambda text: text.split("|"))  # noqa: RUF009
        name: str = field(parse=lambda text: text + ".mp4", format=lambda name: name.removesuffix(".mp4"))

    rows = [Segment("dog|bark", "a")]
    write_csv(tmp_path / "rows.csv", rows)
    assert cells(tmp_path / "rows.csv")[1] == ["dog|bark", "a"]
    assert read_csv(tmp_path / "rows.csv", Segment) == rows


@dataclass
class Doubling:
    size: int

    def __post_init__(self):
        self.size *= 2


@dataclass
class Scaled:
    size: int = field(parse=lambda text: 2 * int(text))


@dataclass
class Unkept:
    size: int
    scale: dataclasses.InitVar[int]


def failing():
    yield Note("a")
    raise OSError("the source failed")


@pytest.mark.parametrize(
    ("rows", "error", "message"),
    [
        (failing(), OSError, "the source failed"),
        ([], ValueError, "no rows to take the column names from; pass row_type="),
        ({"a": Note("a")}, TypeError, r"found a dict; pass its values\(\)"),
        ([("a", 1)], TypeError, "@dataclass, found tuple"),
        ([Note("a"), Scaled(1)], TypeError, "row 2: expected Note, found Scaled"),
        ([Unkept(1, 2)], TypeError, "does not keep its InitVar scale"),
        ([Note("a"), Note(5)], ManifestError, "row 2, column 'text': int 5 would read back as str '5'; make the value"),
        ([Note("a", None)], ManifestError, "row 1, column 'score': NoneType None would not read back"),
        ([Note("\ud800")], ManifestError, "lone surrogate"),
        ([Scaled(1)], ManifestError, r"would read back as int 2; give the parser's inverse as field\(format="),
        ([Doubling(1)], ManifestError, r"row 1 would read back as 'Doubling\(size=4\)'"),
    ],
)
def test_a_failure_leaves_the_old_file(tmp_path, rows, error, message):
    path = tmp_path / "notes.csv"
    path.write_text("old")
    with pytest.raises(error, match=message):
        write_csv(path, rows)
    assert list(tmp_path.iterdir()) == [path]
    assert path.read_text() == "old"


def test_nothing_past_the_readers_limits_is_written(tmp_path):
    with pytest.raises(ManifestError, match="over the limit of 16,777,216 characters"):
        write_csv(tmp_path / "notes.csv", [Note("a" * (2**24 + 1))])
    with pytest.raises(ManifestError, match=r"write it without \.gz"):
        write_csv(tmp_path / "notes.csv.gz", [Note("a" * 2**20)] * 65)


@pytest.mark.parametrize("title", ["Sr No.", "time, in s", '5" disk', "=x", "#", "# frames", " a", "two\nlines", "%"])
@pytest.mark.parametrize("suffix", ["csv", "tsv"])
def test_a_named_column_is_written_and_reads_back(title, suffix):
    row_type = make_dataclass("Row", [("first", str | None, field(column=title)), ("size", int)])
    rows = [row_type("", 1), row_type(None, 2)]
    write_csv(f"memory://named.{suffix}", rows)
    assert read_csv(f"memory://named.{suffix}", row_type) == rows
