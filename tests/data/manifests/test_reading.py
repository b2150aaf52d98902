import csv
import dataclasses
import gzip
import io
import pickle
import random
import tracemalloc
from dataclasses import dataclass, make_dataclass
from datetime import date, datetime, timedelta
from typing import Annotated

import fsspec
import numpy as np
import pydantic
import pytest
from hypothesis import given
from hypothesis import strategies as st

from sapwood.data import DataclassFieldCaster, ManifestError, field, read_csv


@dataclass(frozen=True)
class Clip:
    video_id: str
    label: str
    start: float
    frames: int | None
    is_cc: bool = False


CLIPS = [
    Clip("-4gq", "café au lait", 1.5, 12, True),
    Clip("007", 'say "hi",twice', 0.25, None),
    Clip("#3", "NA", 1234.0, 7),
]
TABLE = [
    ["video_id", "label", "start", "frames", "is_cc"],
    ["-4gq", "café au lait", "1.5", "12", "1"],
    ["007", 'say "hi",twice', "0.25", "", "0"],
    ["#3", "NA", "1234", "7", "0"],
]


def saved(table=TABLE, **options):
    text = io.StringIO()
    csv.writer(text, **{"lineterminator": "\n", **options}).writerows(table)
    return text.getvalue()


def row_of(**types):
    return make_dataclass("Row", types.items())


CLEAN, BODY = saved(), saved(TABLE[1:])
PAIR, TEXTS = row_of(name=str, size=int), row_of(a=str, b=str)


@pytest.fixture
def read(tmp_path):
    def read(content, row_type=Clip, **options):
        path = tmp_path / "clips.csv"
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return read_csv(path, row_type, **options)

    return read


def tuples(rows):
    return list(map(dataclasses.astuple, rows))


def either_way(table):
    """Ways to save a table, with or without its header."""
    clean = saved(table)
    return {
        **{name: clean.encode(name) for name in ("utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "cp1252")},
        **{f"delimiter {d!r}": saved(table, delimiter=d) for d in ",;\t| "},
        **{f"padded {d!r}": saved(table, delimiter=d).replace(d, d + " ").replace('", tw', '",tw') for d in ",;\t|"},
        "gzip": gzip.compress(clean.encode("utf-16")),
        "crlf": saved(table, lineterminator="\r\n"),
        "cr": saved(table, lineterminator="\r"),
        "no last newline": clean.strip(),
        "quote all": saved(table, quoting=csv.QUOTE_ALL),
        "sep line": "sep=:\n" + saved(table, delimiter=":"),
        "decimal commas": saved(table, delimiter=";").replace(".", ","),
        "blank rows": "\n" + clean.replace("\n", '\n\n,,,,\n  \n,\n"","","","",""\n'),
        "comments": "# made by hand, in 2020\n#\n" + clean,
        "NA": clean.replace(",,", ",NA,"),
        "trailing delimiter": clean.replace("\n", ",\n"),
    }


WITH_HEADER = either_way(TABLE) | {
    "title": 'Clips: label and start,,,,\n,,,,\n"Exported\n\nlabel,2020\n' + CLEAN,
    "group names": "ids,ids,time,time,rights\n" + CLEAN,
    "comment header": "# about\n# " + CLEAN,
    "comment header and spaces": "# " + saved(delimiter=" "),
    "header after its comment": "# video_id,label,start,frames,is_cc\n" + CLEAN,
    "titles as words": ' Video ID ,LABEL, Start,frames ,"is\nCC"\n' + BODY,
    "reversed": saved([row[::-1] for row in TABLE]),
    "pandas index": saved([[index or "", *row] for index, row in enumerate(TABLE)]),
    "numbered": saved([[index or "#", *row] for index, row in enumerate(TABLE)]),
    "extra columns": saved([[*row, "x", "y"] for row in TABLE]),
    "only the header trails": CLEAN.replace("\n", ",\n", 1),
    "only the rows trail": saved(TABLE[:1]) + BODY.replace("\n", ",\n"),
    "only the rows are padded": saved(TABLE[:1]) + either_way(TABLE[1:])["padded ','"],
    "aligned": "".join(" | ".join(cell.ljust(16) for cell in row) + "\n" for row in TABLE),
}


@pytest.mark.parametrize("name", WITH_HEADER)
def test_ordinary_files_read_like_a_clean_one(read, name):
    assert read(WITH_HEADER[name]) == CLIPS


@pytest.mark.parametrize("name", either_way(TABLE))
def test_so_do_those_without_a_header(read, name):
    assert read(either_way(TABLE[1:])[name], header=False) == CLIPS


@pytest.mark.parametrize(
    ("content", "row_type", "header", "expected"),
    [
        ("a,b\n x , y \nz,w\n", TEXTS, True, [(" x ", " y "), ("z", "w")]),
        ("a,b\na,b\n#,'\n", TEXTS, True, [("a", "b"), ("#", "'")]),
        ("a   b\n  x  y \nz w\n", TEXTS, True, [("x", "y"), ("z", "w")]),
        ("a\nx y;z\n", row_of(a=str), True, [("x y;z",)]),
        ("x y;z\n", row_of(a=str), False, [("x y;z",)]),
        ("#1,2\n", PAIR, False, [("#1", 2)]),
        *[(f"#a{d}1{d}x\nb{d}2{d}\n", PAIR, False, [("#a", 1), ("b", 2)]) for d in ",;\t|"],
        ("#a,1,\nb,2,\n", PAIR, False, [("#a", 1), ("b", 2)]),
        ("sep= \na 1 x\nb  2 y\n", PAIR, False, [("a", 1), ("b", 2)]),
        ("a,1,x\nb,2,y\n", row_of(a=str), False, [("a",), ("b",)]),
        ("a;b,2\n", PAIR, False, [("a;b", 2)]),
        ("a,b;2\n", PAIR, False, [("a,b", 2)]),
        ("a;1,5\nb;2,5\n", row_of(a=str, b=float), False, [("a", 1.5), ("b", 2.5)]),
        ("x,y\tz\n", TEXTS, False, [("x,y", "z")]),
        ("v,run,1.5,2\n", Clip, False, [("v", "run", 1.5, 2, False)]),
        ("X,x\n1,2\n", row_of(x=int, X=int), True, [(2, 1)]),
        ('a,b\n,1\n"",2\n', row_of(a=str | None, b=int), True, [(None, 1), ("", 2)]),
        ('"a","b"\n"","1"\n', row_of(a=str | None, b=int), True, [(None, 1)]),
        ("name,size\n", PAIR, True, []),
    ],
)
def test_corners(read, content, row_type, header, expected):
    assert tuples(read(content, row_type, header=header)) == expected


@given(
    st.lists(st.tuples(st.integers(), st.text('ab,;|\t "\r\n#é', max_size=6), st.text('a," \n')), max_size=5),
    st.sampled_from(",;\t|"),
    st.sampled_from([csv.QUOTE_ALL, csv.QUOTE_NONNUMERIC]),
)
def test_what_the_csv_module_writes(rows, delimiter, quoting):
    fsspec.filesystem("memory").pipe("oracle.csv", saved(["nab", *rows], delimiter=delimiter, quoting=quoting).encode())
    assert tuples(read_csv("memory://oracle.csv", row_of(n=int, a=str, b=str))) == rows


@pytest.mark.parametrize(
    ("kind", "cells", "expected"),
    [
        (float, ["1,234", "0,5"], [1.234, 0.5]),
        (float, ["1,234", "0.5"], [1234, 0.5]),
        (float, ["1.234", "1.234,5", "1\xa0234,5", "\u22121,5E+03"], [1234, 1234.5, 1234.5, -1500]),
        (float, ["1.234"], [1.234]),
        (float | None, ["NA", "", "0,125"], [None, None, 0.125]),
        (int, ["1,234", "1,234,567", "12,34,567"], [1234, 1234567, 1234567]),
        (int, ["45.000", "1.234.567"], [45000, 1234567]),
        (int, ["1 234", "6,0"], [1234, 6]),
        (np.float32, ["1,25", "0,5"], [1.25, 0.5]),
        (pydantic.PositiveInt | None, ["45.000", "1.417"], [45000, 1417]),
        (int | float, ["1.234", "0,5"], [1234, 0.5]),
        (Annotated[float | None, pydantic.Field(gt=0)], ["1,5", "", "NA"], [1.5, None, None]),
        (Annotated[str | None, pydantic.Field(min_length=2)], ["ab", ""], ["ab", None]),
        (date, ["03/04/2020", "13/4/2020"], [date(2020, 4, 3), date(2020, 4, 13)]),
        (date, ["03/04/2020", "4/13/2020"], [date(2020, 3, 4), date(2020, 4, 13)]),
        (date, ["2020/4/4", "4 Apr 2020", "April 4, 2020", "04-apr-2020", "4.4.2020"], [date(2020, 4, 4)] * 5),
        (
            datetime,
            ["4/13/2020 12:05 AM", "4/1/2020 1:00:00 PM"],
            [datetime(2020, 4, 13, 0, 5), datetime(2020, 4, 1, 13)],
        ),
        (timedelta, ["00:00:01,50", "1,5"], [timedelta(seconds=1.5)] * 2),
    ],
)
@pytest.mark.parametrize("gap", [0, 600])
def test_a_column_settles_its_notation_however_far_down(read, kind, cells, expected, gap):
    cells, expected = cells[:1] * gap + cells, expected[:1] * gap + expected
    rows = read("id;x\n" + "".join(f"a;{cell}\n" for cell in cells), row_of(id=str, x=kind))
    assert [row.x for row in rows] == expected


NUMBERS, DATES = row_of(x=float, y=float), row_of(day=date)


@pytest.mark.parametrize(
    ("content", "row_type", "message"),
    [
        (
            'x,y\n1,2\n"1,234",3\n',
            NUMBERS,
            "line 3, column 'x': '1,234' is ambiguous: 1234 with a decimal point or 1.234 with",
        ),
        ("x;y\n1.234;0,5\n", NUMBERS, "line 2, column 'x': '1.234' is ambiguous"),
        ("name;size\na;45.000\n", PAIR, "line 2, column 'size': '45.000' is ambiguous"),
        ("name;size\na;45.000\n", row_of(name=str, size=np.int64), "'45.000' is ambiguous"),
        ("x;y\n1,5;1\n2.5;1\n", NUMBERS, "line 3, column 'x': '2.5' has a decimal point, but '1,5' on line 2 has a"),
        (
            "day\n03/04/2020\n",
            DATES,
            "line 2, column 'day': '03/04/2020' is ambiguous: 2020-04-03 with the day first or 2020-03-04 with",
        ),
        ("day\n13/04/2020\n04/13/2020\n", DATES, "line 3, column 'day': '04/13/2020' has the month first, but"),
        ("day\n13/04/20\n", DATES, "line 2, column 'day': expected a date such as 2020-04-03, found '13/04/20'"),
        ("x,y\n1,1e999\n", NUMBERS, "line 2, column 'y': expected a number, found '1e999'"),
        ("x,y\n1,bad\nworse,1\n2\n", NUMBERS, "line 2, column 'y': expected a number, found 'bad'"),
        ('name,size\n"a\r\nb\nc",1\n\nd,3.9\n', PAIR, "line 6, column 'size': expected an integer, found '3.9'"),
        (
            "name,size\n" + '"a\nb",1\n' * 600 + "c,\x1b[0m\n",
            PAIR,
            "line 1202, column 'size': expected an integer, found '\\x1b[0m'",
        ),
        (
            "x,y\n1,2\nTotal,2\n",
            NUMBERS,
            "line 3, column 'x': expected a number, found 'Total'; this line looks like a",
        ),
        ("name,size\na,\n", PAIR, "found an empty value; fill it in, or add `| None` to the field's type"),
        (
            "name,size\na,1\nname,size\n",
            PAIR,
            "line 3, column 'size': expected an integer, found 'size'; this line looks like a header",
        ),
        ("name,size\na,1\nb\n", PAIR, "line 3, column 'size': the row is too short: expected 2 cells, found 1 in 'b'"),
        (
            "name,size\na,1\nb,c,2\n",
            PAIR,
            "line 3: the row is too long: expected 2 cells, found 3 in 'b,c,2'; put quotes",
        ),
        ("a,b\nx,y\nhello,world,\n", TEXTS, "line 3: the row is too long"),
        ('a,b\nx,y\nz,"open\nw,v\n', TEXTS, "line 3: unclosed quote in 'z,\"open'"),
        ('a,b\nz,"open\nw,"v"\n', TEXTS, "line 2: unclosed quote, or text after a closing quote"),
        ('a,"b\nx,y\n', TEXTS, "line 1: unclosed quote"),
        ("a,b, A\n1,2,3\n", TEXTS, "line 1, column 'A': the name is repeated in the header, in columns 1 and 3"),
        ("a,b,x,x\n1,2,3,4\n", TEXTS, "line 1, column 'x': the name is repeated"),
        ("name,length\na,1\n", PAIR, "line 1: expected a header with 'size', found 'name', 'length'; rename"),
        ("a,1\n", PAIR, "line 1: expected a header with 'name', 'size', found 'a', '1'; with none, pass header=False"),
        ("a,1\nname,size\nz,2\n", PAIR, "line 1: found a row of data above the header on line 2"),
        *[(content, PAIR, ": the file is empty") for content in ("", "\ufeff", "\n,\n", "sep=;\n")],
        ("a,b\né,x\ny,é".encode()[:-1], TEXTS, "line 3: byte 0xc3 is not valid utf-8"),
        ("a,b\né,x\n".encode() + b"\x81,y\n", TEXTS, "line 3: byte 0x81 is not valid utf-8; fix the line, or pass"),
        (b"PK\x03\x04\x14\x00", TEXTS, "the file is a zip archive or an Excel workbook"),
        (gzip.compress(b"a,b\nx,y\n")[:-5], TEXTS, "the gzip data is damaged or cut off"),
    ],
    ids=lambda value: value[:30] if isinstance(value, str) else "",
)
def test_broken_or_ambiguous(read, tmp_path, content, row_type, message):
    with pytest.raises(ManifestError) as caught:
        read(content, row_type)
    text = str(pickle.loads(pickle.dumps(caught.value)))
    assert text.startswith(str(tmp_path / "clips.csv"))
    assert message in text
    assert text.isprintable() and len(text) < len(str(tmp_path)) + 220


@pytest.mark.parametrize(
    ("content", "row_type", "message"),
    [
        ("a,b;c\n", TEXTS, "line 1: the delimiter is ambiguous: ',' or ';'; pass delimiter="),
        ("a,1,2\n", PAIR, "line 1: the row is too long"),
        ("a\nb,1\nc,2\n", PAIR, "line 1, column 'size': the row is too short"),
        ("#a,x\nb,1\n", PAIR, "line 1, column 'size': expected an integer"),
        ("name,size\nb,1\n", PAIR, "this line looks like a header"),
        ("a,1\nb,2,x\n", PAIR, "line 2: the row is too long: expected 2 cells"),
        ("a,1,x\nb,2,y\nc,3\n", PAIR, "line 3: the row is too short: expected 3 cells"),
        ("a,1,x\nb,2,y\nc,3,z,z\n", PAIR, "line 3: the row is too long: expected 3 cells"),
        ("a big cat\na small dog\n", TEXTS, "line 1: the row is too long"),
        ("a;1,5;x\nb;2,5;y\n", TEXTS, "the delimiter is ambiguous"),
        ("1,5\n2,5\n", row_of(a=float), "line 1: the row is too long"),
        ("a;1,5\nb;2,5\n", row_of(a=str), "line 1: the row is too long"),
    ],
)
def test_broken_without_a_header(read, content, row_type, message):
    with pytest.raises(ManifestError, match=message):
        read(content, row_type, header=False)


def test_a_given_delimiter_and_encoding(read):
    assert tuples(read("Я:b,c\n".encode("cp1251"), TEXTS, header=False, delimiter=":", encoding="cp1251")) == [
        ("Я", "b,c")
    ]
    assert read(CLEAN.encode("utf-8-sig"), encoding="utf-8") == CLIPS


@given(
    st.lists(st.sampled_from(["a,1", "b c,2", ",3", '"x\ny",4', "", ","]), max_size=4), st.sampled_from(["\n", "\r\n"])
)
def test_long_files_whose_stretches_differ(stretches, ending):
    text = ending.join(["name,size", *(line for line in stretches for _ in range(301))]) + ending
    rows = [
        (name, int(size)) for name, size in filter(any, csv.reader(io.StringIO(text, newline=""))) if size != "size"
    ]
    fsspec.filesystem("memory").pipe({"long.csv": text.encode(), "shifted.csv": (text + "a\n1,b,2\n").encode()})
    assert tuples(read_csv("memory://long.csv", PAIR)) == rows
    with pytest.raises(ManifestError, match=f"line {len(text.splitlines()) + 1}, column 'size': the row is too short"):
        read_csv("memory://shifted.csv", PAIR)


def test_the_encoding_does_not_change_what_is_read(read):
    for encoding in "utf-8", "utf-16", "cp1252":
        content = 'a,b\näöüß,€ “1”\n"",x\n,y\n'.encode(encoding)
        assert tuples(read(content, row_of(a=str | None, b=str))) == [("äöüß", "€ “1”"), ("", "x"), (None, "y")]
    assert read(CLEAN.encode("utf-16-le"), encoding="utf-16") == CLIPS


@pytest.mark.parametrize("encoding", ["utf-8", "cp1252"])
def test_the_first_accent_may_come_late(read, encoding):
    assert read(("a,b\n" + "plain,text\n" * 40_000 + "café,x\n").encode(encoding), TEXTS)[-1].a == "café"


@pytest.mark.parametrize("title", ["BMI", "ID3", "MZ"])
def test_a_title_that_begins_as_a_binary_format_does(read, title):
    assert tuples(read(f"{title},b\né,x\n", row_of(**{title: str}))) == [("é",)]


def test_limits(read):
    before = csv.field_size_limit()
    assert read(f'a,b\nx,"{"y" * 10**6}"\n', TEXTS)[0].b == "y" * 10**6
    assert csv.field_size_limit() == before
    with pytest.raises(ManifestError, match="line 2: a cell is over the limit of 16,777,216 characters"):
        read("a,b\nx," + "y" * (2**24 + 1), TEXTS)
    with pytest.raises(ManifestError, match="may expand to 64 MiB or 100 times its size"):
        read(gzip.compress(b"\n" * 2**20) * 500, TEXTS)


def test_keys(read):
    content = "name,size\na,1\n\nb,2\na,3\n"
    by_size = read(content, PAIR, key="size")
    assert type(by_size) is dict and list(by_size) == [1, 2, 3]
    groups = read(content, PAIR, key="name", many=True)
    assert type(groups) is dict and groups == {"a": [PAIR("a", 1), PAIR("a", 3)], "b": [PAIR("b", 2)]}
    assert list(read(content, PAIR, key=("name", "size"))) == [("a", 1), ("b", 2), ("a", 3)]
    with pytest.raises(
        ManifestError, match="line 5, column 'name': duplicate key 'a', first seen on line 2; pass many"
    ):
        read(content, PAIR, key="name")
    with pytest.raises(ManifestError, match=r"line 2, column 'tags': expected a key that can be hashed, found \[1\]"):
        read("tags\n[1]\n", row_of(tags=list[int]), key="tags")


@pytest.mark.parametrize("base", [object, DataclassFieldCaster])
def test_any_dataclass_and_a_parser_runs_once_a_row(read, base):
    calls = []

    @dataclass(kw_only=True)
    class Row(base):
        name: str = field(parse=lambda text: calls.append(text) or text + ".mp4")
        tags: list[int] = dataclasses.field(default_factory=list)
        sizes: list[int]
        score: float = 0.0

    a, b = read("sizes,name,score\n[1],a,0.5\n[1],b,1\n", Row)
    assert (a.name, a.tags, a.sizes, a.score) == ("a.mp4", [], [1], 0.5)
    assert type(a.name) is str and a.sizes is not b.sizes
    assert calls == ["a", "b"]


def test_a_row_that_its_class_refuses(read):
    @dataclass
    class Span:
        start: int
        end: int

        def __post_init__(self):
            if self.end < self.start:
                raise ValueError("ends before it starts")

    with pytest.raises(ManifestError, match="line 3: Span refused the row with ValueError: ends before it starts"):
        read("start,end\n1,2\n4,3\n", Span)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"row_type": dict}, "expected a class decorated with @dataclass, found dict"),
        ({"row_type": PAIR, "key": "id"}, r"key must name a field of Row \(name, size\), found 'id'"),
        ({"many": True}, "pass key= too"),
        ({"delimiter": "\\t"}, "delimiter must be one character"),
    ],
)
def test_mistakes(read, options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        read(CLEAN, **options)


@pytest.mark.parametrize(
    ("content", "names", "expected"),
    [
        ("clip\tduration[ms]\na\t6660\n", ["duration_ms"], (6660,)),
        ('Sr No.,"Duration, ms",Score (%)\n1,2,3\n', ["sr_no", "duration_ms", "score"], (1, 2, 3)),
        ("score%,score,score*\n1,2,3\n", ["score"], (2,)),
        ("Score (%),x\n1,2\n", ["score"], (1,)),
        ("size;\n1;\n", ["size"], (1,)),
        ("Size:\nsize\n1\n", ["size"], (1,)),
    ],
)
def test_titles_with_punctuation(read, content, names, expected):
    assert tuples(read(content, row_of(**dict.fromkeys(names, int)))) == [expected]


def test_a_field_names_its_column(read):
    @dataclass
    class Row:
        gain: float = field(column="gain (+)")
        loss: float = field(column="gain (-)")
        name: str = field(str.upper, column="Speaker")
        number: int = field(column="#", default=0)

    assert read("#,name,gain (-),Gain (+),speaker\n7,x,1,2,ann\n", Row) == [Row(2, 1, "ANN", 7)]
    with pytest.raises(ManifestError, match=r"expected a header with 'Speaker', found .* field\(column=\.\.\.\)"):
        read("name,gain (-),gain (+)\nx,1,2\n", Row)
    with pytest.raises(ManifestError, match="the name is repeated in the header, in columns 1 and 2"):
        read("gain (-),gain (+)\n1,2\n", row_of(gain=int))
    with pytest.raises(TypeError, match=r"Row\.a and b both name the column 'a'"):
        read("a\n1\n", make_dataclass("Row", [("a", int), ("b", int, field(column="a"))]))
    with pytest.raises(TypeError, match="column must be the title of a column, found 3"):
        field(column=3)


@pytest.mark.parametrize(
    ("content", "expected"),
    [
        ('n,x\n"1,417","1,234.5"\n"25,158",3.5\n36,0.5\n', [1417, 25158, 36]),
        ('n,x\n"1,000",1\n', [1000]),
        ("n\tx\n-1,417\t1\n", [-1417]),
        ("n;x\n2,000;1\n1,417;1\n", [2000, 1417]),
        ("n;x\n45.000;0,5\n1.417;1\n", [45000, 1417]),
        ("n;x\n1,417;0,5\n", "'1,417' is ambiguous"),
        ("n;x\n1.417;0.5\n", "'1.417' is ambiguous"),
        ("n;x\n1,000;1\n", "'1,000' is ambiguous"),
        ("n,x\n1.417,1\n", "expected an integer, found '1.417'"),
    ],
)
def test_an_integer_settles_a_group_of_thousands(read, content, expected):
    if isinstance(expected, str):
        with pytest.raises(ManifestError, match=expected):
            read(content, row_of(n=int, x=float))
    else:
        assert [row.n for row in read(content, row_of(n=int, x=float))] == expected


@pytest.mark.parametrize("label", ["Total", "Grand total:", "SUM"])
def test_a_total_is_kept_with_a_warning(read, label):
    with pytest.warns(UserWarning, match=f"line 4: the last row, '{label},30', looks like a total") as caught:
        assert len(read(f"name,size\na,10\nb,20\n{label},30\n", PAIR)) == 3
    assert caught[0].filename == __file__


@pytest.mark.parametrize("last", ["c,30", "total,7", "summer,30", ",30"])
def test_other_last_rows_are_no_total(read, last):
    assert len(read(f"name,size\na,10\nb,20\n{last}\n", PAIR)) == 3


@pytest.mark.parametrize(
    ("start", "what"),
    [(b"PK\x03\x04", "a zip archive"), (b"\0\0\0\x18ftypmp42", "binary"), (b"\x93NUMPY\x01\0", "binary")],
)
@pytest.mark.parametrize("compress", [bytes, gzip.compress])
def test_a_large_binary_file_is_refused_by_its_start(tmp_path, start, what, compress):
    with (tmp_path / "large").open("wb") as file:
        file.write(compress(start + random.Random(0).randbytes(10**5)))
        file.truncate(2**28)
    tracemalloc.start()
    try:
        with pytest.raises(ManifestError, match=f"expected CSV text, plain or gzipped, but the file is {what}"):
            read_csv(tmp_path / "large", TEXTS)
        assert tracemalloc.get_traced_memory()[1] < 2**25
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize(
    ("encoding", "text"), [("utf-16", "😀😀"), ("utf-32", "😀"), ("utf-16-le", "日本語"), ("utf-16-be", "café")]
)
@pytest.mark.parametrize("shift", range(7))
def test_long_text_with_zero_bytes_is_not_binary(read, encoding, text, shift):
    assert len(read(("a,b" + " " * shift + "\n" + f"{text},x\n" * 6000).encode(encoding), TEXTS)) == 6000
