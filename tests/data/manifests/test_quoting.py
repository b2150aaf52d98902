"""Files split by tabs or pipes, in which a quote may be plain text."""

import csv
import dataclasses
import io
import itertools

import fsspec
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from sapwood.data import ManifestError, read_csv, write_csv

Speech = dataclasses.make_dataclass("Speech", [("path", str), ("sentence", str), ("votes", int)])
Pair = dataclasses.make_dataclass("Pair", [("path", str), ("sentence", str)])
TITLES = ("path", "sentence", "votes")


def read(text, row_type=Speech, **options):
    fsspec.filesystem("memory").pipe("speech.tsv", text.encode())
    return list(map(dataclasses.astuple, read_csv("memory://speech.tsv", row_type, **options)))


def joined(rows, delimiter="\t", ending="\n"):
    return "".join(delimiter.join(map(str, row)) + ending for row in rows)


def rows_of(sentences):
    return [(f"{index}.mp3", sentence, index) for index, sentence in enumerate(sentences)]


AS_TEXT = {
    "a quote starts a cell": ["It rained.", '"Come in," she said.'],
    "a whole cell": ["It rained.", '"Come in."'],
    "a whole cell with a comma": ["Well, it rained.", '"Come in, please."'],
    "never closed": ['"We leave at dawn.', "It rained.", "It stopped."],
    "opened twice": ['"We leave.', '"We return.'],
    "a span and an inner quote": ['"We leave.', "It rained.", 'We return."', 'A 5" disk.'],
    "a span and a whole cell": ['"We leave.', 'We return."', '"Yes."', "No way."],
    "doubled at the edges": ['""Yes""', "No way."],
    "a lone quote": ['"', "It rained."],
    "far down": ["It rained."] * 700 + ['"Come in."', '"Go," she said.'],
}


@pytest.mark.parametrize("name", AS_TEXT)
@pytest.mark.parametrize(("delimiter", "ending", "header"), itertools.product("\t|", ["\n", "\r\n"], [True, False]))
def test_quotes_that_are_text(name, delimiter, ending, header):
    rows = rows_of(AS_TEXT[name])
    assert read(joined([TITLES] * header + rows, delimiter, ending), header=header) == rows


def test_pipes_are_not_quoted_for_a_space_at_the_end():
    rows = rows_of(["It rained.", '"Come in. "'])
    assert read(joined(rows, "|"), header=False) == rows


def test_a_sentence_and_its_normal_form():
    sentences = ['"The first words, then', "more of them", 'and the last."', '"Quite so."']
    rows = [(f"LJ001-{index}", sentence, sentence) for index, sentence in enumerate(sentences)]
    row_type = dataclasses.make_dataclass("Line", [("id", str), ("text", str), ("normal", str)])
    assert read(joined(rows, "|"), row_type, header=False) == rows
    assert read(joined(rows[:3], "|"), row_type, header=False) == rows[:3]


@pytest.mark.parametrize(
    ("sentences", "message", "enclosed"),
    [
        (
            ['"We leave.', "It rained.", 'We return."'],
            "line 2: .* may be several cells or one",
            ["We leave.\t0\n1.mp3\tIt rained.\t1\n2.mp3\tWe return."],
        ),
        (['5" disk', '"A ""big"" cat"'], "line 3: .* as a spreadsheet does it", ['5" disk', 'A "big" cat']),
        (["cat", '"big dog"'], "line 3: .* quoted for its spaces", ["cat", "big dog"]),
    ],
)
def test_what_reads_both_ways_needs_the_option(sentences, message, enclosed):
    text = joined([TITLES, *rows_of(sentences)])
    with pytest.raises(ManifestError, match=f"{message}.*; pass quoting=False if quotes are text, or quoting=True"):
        read(text)
    with pytest.raises(ManifestError, match="pass quoting=False"):
        read(joined(rows_of(sentences)), header=False)
    for quoting in False, csv.QUOTE_NONE:
        assert read(text, quoting=quoting) == rows_of(sentences)
    for quoting in True, csv.QUOTE_MINIMAL:
        assert [row[1] for row in read(text, quoting=quoting)] == enclosed


def test_a_damaged_row_between_two_quotes_is_reported():
    text = joined([TITLES, ("a", '"We leave.', 1), ("b",), ("c", 'We return."', 3), ("d", '5" disk', 4)])
    with pytest.raises(ManifestError, match=r"line 3.*the row is too short"):
        read(text)


def test_a_quoted_file_that_was_cut_off_is_reported():
    with pytest.raises(ManifestError, match=r"line 3: unclosed quote.*cut off"):
        read('path\tsentence\na\t"Yes, please."\nb\t"No, tha', Pair)


def test_the_option_serves_commas_too():
    text = 'path,sentence\na,"Come in" she said\nb,""\n'
    with pytest.raises(ManifestError, match="or pass quoting=False"):
        read(text, Pair)
    assert read(text, Pair, quoting=False) == [("a", '"Come in" she said'), ("b", '""')]
    with pytest.raises(ValueError, match=r"quoting must be True .* found 'no'"):
        read(text, Pair, quoting="no")


def sentences(pieces):
    return st.lists(st.lists(st.sampled_from(pieces), min_size=1, max_size=5).map("".join), min_size=1, max_size=6)


@settings(max_examples=300)
@given(sentences(['"', '"', "Yes", "no way", ", "]), st.sampled_from("\t|"), st.booleans())
def test_joined_rows_are_never_lost(texts, delimiter, header):
    """They keep their text too, unless a CSV writer could have written the very same file."""
    rows = rows_of(["Well, it rained.", *texts])
    try:
        found = read(joined([TITLES] * header + rows, delimiter), header=header)
    except ManifestError as error:
        assert "pass quoting=False" in str(error)
    else:
        assert found == rows or any('""' in text for text in texts)
        assert len(found) == len(rows)


@settings(max_examples=300)
@given(
    sentences(['"', "Yes", "no way", ",", "\t", "|", "\n", "\r\n"]),
    st.sampled_from("\t|"),
    st.sampled_from([csv.QUOTE_MINIMAL, csv.QUOTE_ALL, csv.QUOTE_NONNUMERIC]),
)
def test_what_the_csv_module_writes_is_never_misread(texts, delimiter, quoting):
    rows, file = rows_of(texts), io.StringIO()
    csv.writer(file, delimiter=delimiter, quoting=quoting).writerows([TITLES, *rows])
    try:
        assert read(file.getvalue()) == rows
    except ManifestError as error:
        assert "quoting=True" in str(error)
        assert any(delimiter in text and "\n" in text for text in texts)


@pytest.mark.parametrize(
    ("cells", "expected"),
    [
        (['"Yes, please."', "No way."], ["Yes, please.", "No way."]),  # Excel quotes commas
        (['"Yes"', '"No"', "NA"], ["Yes", "No", "NA"]),  # R quotes all text
        (['"It\'s late."', "Yes, it is.", '"""Go,"" he said."'], ["It's late.", "Yes, it is.", '"Go," he said.']),
        (['"It\'s late."', "Yes, it is."] * 10, ["It's late.", "Yes, it is."] * 10),
        (['" Yes"', "No", '""'], [" Yes", "No", ""]),
        (['"two\nlines"', '5" disk'], ["two\nlines", '5" disk']),
    ],
)
def test_what_other_programs_write(cells, expected):
    assert read(joined([TITLES, *rows_of(cells)])) == rows_of(expected)


def test_a_written_cell_that_looks_like_rows_reads_back():
    row_type = dataclasses.make_dataclass("Row", [("path", str | None), ("sentence", str)])
    rows = [row_type("", "one\nb\ttwo"), row_type(None, "three")]
    write_csv("memory://rows.tsv", rows)
    assert read_csv("memory://rows.tsv", row_type) == rows
