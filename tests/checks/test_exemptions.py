"""The source names, beside each exemption, the test with the healthy code behind it."""

import re
from pathlib import Path

import sapwood.checks


def names_in(folder, pattern):
    return {name for file in folder.rglob("*.py") for name in re.findall(pattern, file.read_text(encoding="utf-8"))}


def test_every_test_that_the_source_names_exists():
    named = names_in(Path(sapwood.checks.__file__).parent, r"\btest_\w+")
    assert named and not named - names_in(Path(__file__).parent, r"def (test_\w+)")
