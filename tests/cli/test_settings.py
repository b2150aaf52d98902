"""Options from `pyproject.toml` and from the environment."""

from pathlib import Path

import pytest

from sapwood.cli import run, settings


@pytest.fixture(autouse=True)
def _in_a_projects_subfolder(tmp_path, monkeypatch):
    (tmp_path / "scripts").mkdir()
    monkeypatch.chdir(tmp_path / "scripts")


def read(table):
    Path("../pyproject.toml").write_text(f"[tool.sapwood]\n{table}")
    return settings.read(run._FLAGS)


def test_a_variable_wins_over_the_file(monkeypatch):
    monkeypatch.setenv("SAPWOOD_STRICT", "0")
    monkeypatch.setenv("SAPWOOD_HANG_AFTER", "90")
    found = read('on-fault = "skip"\nmax_skips = 2\nstrict = true\nhang-after = "none"')
    assert found == {"on_fault": "skip", "max_skips": 2, "strict": False, "hang_after": 90.0}


@pytest.mark.parametrize(
    ("table", "message"),
    [
        ('on-faults = "skip"', "on-faults: there is no such option; expected one of strict, on-fault"),
        ('on-fault = "ignore"', "on-fault: expected one of raise, skip, drop, warn, found 'ignore'"),
        ("keep = 1.5", "keep: expected a whole number"),
        ("hang-after = -1", "hang-after: expected a number of seconds"),
        ("core-dir = false", "core-dir: expected a value that the flag accepts"),
        ('pdb = "perhaps"', "pdb: expected true or false"),
        ("keep =", "Invalid value"),
    ],
)
def test_a_bad_setting_is_named_with_its_file(table, message):
    with pytest.raises(ValueError, match=f"pyproject.toml: .*{message}"):
        read(table)


def test_another_tools_broken_file_is_left_alone():
    Path("pyproject.toml").write_text("[tool.black")
    assert read("keep = 1") == {}


def test_a_file_as_windows_saves_it():
    Path("../pyproject.toml").write_bytes('[tool.sapwood]\r\ncore-dir = "cörés"\r\n'.encode("utf-8-sig"))
    assert settings.read(run._FLAGS) == {"core_dir": "cörés"}
