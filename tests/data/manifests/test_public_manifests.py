"""Public annotation files, against facts computed with pandas."""

import dataclasses
import json
from dataclasses import dataclass, make_dataclass
from datetime import timedelta
from fractions import Fraction

import pytest

from sapwood.data import ManifestError, field, read_csv, secs_to_pts, write_csv


@pytest.fixture
def folder(shared):
    return shared / "manifests"


def test_kinetics(folder, tmp_path):
    columns = {"label": str, "youtube_id": str, "time_start": int, "time_end": int, "split": str, "is_cc": bool}
    rows = read_csv(folder / "kinetics-400_val.csv", make_dataclass("Row", columns.items()))
    assert (len(rows), len({row.label for row in rows})) == (19_906, 400)
    assert (sum(row.is_cc for row in rows), sum(row.time_start for row in rows)) == (519, 1_800_294)
    write_csv(tmp_path / "copy.csv", rows)
    assert (tmp_path / "copy.csv").read_text().count(",-") == 644


def test_epic_kitchens(folder):
    @dataclass
    class Action:
        video_id: str
        narration_timestamp: timedelta | None
        start_timestamp: timedelta
        stop_timestamp: timedelta
        all_nouns: list[str]

    videos = read_csv(folder / "EPIC_100_validation.csv", Action, key="video_id", many=True)
    rows = [row for actions in videos.values() for row in actions]
    assert (len(rows), len(videos), sum(len(row.all_nouns) for row in rows)) == (9_668, 138, 11_342)
    assert sum(row.narration_timestamp is None for row in rows) == 70
    assert sum((row.stop_timestamp - row.start_timestamp for row in rows), timedelta()).total_seconds() == 35_609.07
    ticks = secs_to_pts([row.start_timestamp.total_seconds() for row in rows], Fraction(1, 60000))
    assert ticks.tolist() == [row.start_timestamp * 60000 // timedelta(seconds=1) for row in rows]


def test_vggsound(folder):
    rows = read_csv(folder / "vggsound_test.csv", make_dataclass("Row", [("file", str), ("label", str)]), header=False)
    assert (len(rows), len({row.label for row in rows})) == (15_446, 309)


def test_audioset(folder, tmp_path):
    @dataclass
    class Segment:
        ytid: str
        start_seconds: float
        end_seconds: float
        positive_labels: list[str] = field(parse=lambda text: text.split(","))  # noqa: RUF009

    path, whole = folder / "audioset_eval_truncated.csv", tmp_path / "whole.csv"
    whole.write_text(path.read_text().rpartition("\n")[0])
    for header in True, False:
        with pytest.raises(ManifestError, match="line 14036, column 'positive_labels': the row is too short"):
            read_csv(path, Segment, header=header)
        rows = read_csv(whole, Segment, header=header)
        labels = [label for row in rows for label in row.positive_labels]
        assert (len(rows), len(labels), len(set(labels))) == (14_032, 35_571, 527)


def test_ava(folder):
    box = [(name, float) for name in ("x1", "y1", "x2", "y2")]
    row_type = make_dataclass("Row", [("video", str), ("second", int), *box, ("action", int), ("person", int)])
    videos = read_csv(folder / "ava_sample.csv", row_type, header=False, key="video", many=True)
    seconds = [row.second for rows in videos.values() for row in rows]
    assert (len(seconds), len(videos), sum(seconds)) == (8, 2, 7_218)
    first_two = make_dataclass("Row", [("video", str), ("second", int)])
    assert sum(row.second for row in read_csv(folder / "ava_sample.csv", first_two, header=False)) == 7_218


def test_csv_spectrum(folder):
    paths = sorted(folder.glob("csv-spectrum/csvs/*.csv"))
    assert len(paths) == 11
    for path in paths:
        expected = json.loads((folder / "csv-spectrum/json" / f"{path.stem}.json").read_bytes())
        rows = read_csv(path, make_dataclass("Row", [(name, str) for name in expected[0]]))
        assert list(map(dataclasses.asdict, rows)) == expected, path.name


def test_small_files_in_the_manner_of_public_ones(folder):
    def read(name, **types):
        return read_csv(folder / "small" / name, make_dataclass("Row", types.items()))

    with pytest.raises(ManifestError, match="pass quoting=False"):
        read("quote_span.tsv", path=str, sentence=str, up_votes=int)
    assert [row.sentence for row in read("quote_start.tsv", sentence=str)] == ["It rained.", '"Come in," she said.']
    assert read("units.tsv", duration_ms=int)[0].duration_ms == 6660
    assert [row.frames for row in read("thousands.csv", frames=int)] == [1417, 25158, 36]
    with pytest.warns(UserWarning, match="looks like a total"):
        assert len(read("total.csv", clip=str, frames=int)) == 3
