"""The forms of a command line, and what is said of one that cannot be run."""

import shutil
import sys

import pytest

from sapwood.cli.main import main
from sapwood.diff.command import Command, DiffError


@pytest.fixture(autouse=True)
def _in_a_project(tmp_path, monkeypatch):
    (tmp_path / "old copy").mkdir()
    for name in ("train.py", "old copy/port.py"):
        (tmp_path / name).touch()
    monkeypatch.chdir(tmp_path)


def test_a_script_and_a_module_get_this_python():
    assert Command.parse("train.py --name 'a b'").words == [sys.executable, "train.py", "--name", "a b"]
    assert Command.parse("-m package.train").words == [sys.executable, "-m", "package.train"]


def test_a_program_is_run_as_it_is():
    assert Command.parse("sh -c 'exit 0'").words == [shutil.which("sh"), "-c", "exit 0"]
    assert Command.parse(f"{sys.executable} train.py").words == [sys.executable, "train.py"]


def test_a_folder_and_variables(tmp_path):
    command = Command.parse("cd 'old copy' && A=1 B='x y' port.py C=2")
    assert (command.folder, command.variables) == (str(tmp_path / "old copy"), {"A": "1", "B": "x y"})
    assert command.words[1:] == ["port.py", "C=2"]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "expected a command such as \"train.py --lr 0.1\", found ''"),
        ("trian.py", "there is no script or program trian.py"),
        ("cd nowhere && train.py", "there is no folder .*nowhere"),
        ("train.py 'open", "no closing quotation"),
        ("train.py | tee log", r"there is no shell to read \|; put it into a shell script"),
    ],
)
def test_a_command_that_cannot_be_run(text, message):
    with pytest.raises(DiffError, match=message):
        Command.parse(text)


def test_a_flag_may_stand_between_the_commands(capsys):
    assert main(["diff", "train.py", "--steps", "3", "missing.py --lr 1"]) == 2
    assert "there is no script or program missing.py" in capsys.readouterr().err


def test_a_command_without_its_quotes(capsys):
    with pytest.raises(SystemExit, match="2"):
        main(["diff", "train.py", "--lr", "3", "train.py"])
    assert "found --lr 3 train.py besides; put each in quotes" in capsys.readouterr().err
