"""The manual's examples run, the output that each page opens with is real, and the links lead somewhere.

A page's Python blocks run in one namespace. The exception is a block that begins with `# train.py`: that is a script of
its own, which is run by the command in the page's first block of text.
"""

import re
import runpy
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
SCRIPT = "# train.py\n"
VARYING = r"\d+\.\d+(?:e[+-]\d+)?|\d{4,}|[▁-█]+"
"""Measured numbers and their bars, which differ between processors and versions of torch."""


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", page.read_text(encoding="utf-8"), re.MULTILINE | re.DOTALL)


def examples(page):
    return [block for block in blocks(page, "python") if not block.startswith(SCRIPT)]


def scripts(page):
    return [block for block in blocks(page, "python") if block.startswith(SCRIPT)]


def assert_shows(output, shown):
    """A line of `...` in `shown` stands for lines that the page leaves out."""
    rest = re.sub(VARYING, "#", output)
    for part in re.sub(VARYING, "#", shown).split("...\n"):
        assert part in rest, output
        rest = rest[rest.index(part) + len(part) :]


@pytest.mark.filterwarnings(
    "ignore::UserWarning:(?!sapwood)", "ignore::lightning.fabric.utilities.warnings.PossibleUserWarning"
)
@pytest.mark.parametrize("page", [page for page in PAGES[1:] if examples(page)], ids=lambda page: page.name)
def test_the_examples_run(page, tmp_path, monkeypatch, capsys, caplog):
    monkeypatch.chdir(tmp_path)
    Path("train.py").write_text("\n".join(examples(page)), encoding="utf-8")
    runpy.run_path(str(tmp_path / "train.py"), run_name="__main__")
    for shown in blocks(page, "text")[:1]:
        if not shown.startswith("$ "):
            assert_shows(
                capsys.readouterr().out + "".join(f"Sapwood: {message}\n" for message in caplog.messages), shown
            )


@pytest.mark.parametrize("page", [page for page in PAGES[1:] if scripts(page)], ids=lambda page: page.name)
def test_the_opening_command_shows_real_output(page, tmp_path):
    (script,) = scripts(page)
    (tmp_path / "train.py").write_text(script, encoding="utf-8")
    prompt, _, shown = blocks(page, "text")[0].partition("\n")
    command = [sys.executable, "-m", *shlex.split(prompt.removeprefix("$ "))]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert_shows(done.stdout + done.stderr, shown)


@pytest.mark.parametrize("command", ["run", "check"])
def test_the_readme_shows_real_output(command, tmp_path):
    (tmp_path / "train.py").write_text(*blocks(PAGES[0], "python"), encoding="utf-8")
    prompt = f"$ sapwood {command} train.py\n"
    (shown,) = [block.removeprefix(prompt) for block in blocks(PAGES[0], "text") if block.startswith(prompt)]
    done = subprocess.run([sys.executable, "-m", *prompt.split()[1:]], cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 1
    assert all(part in done.stdout + done.stderr for part in shown.split("...\n"))


COMPARISONS = [block for page in PAGES for block in blocks(page, "text") if block.startswith("$ sapwood diff")]


@pytest.mark.slow
@pytest.mark.parametrize("block", COMPARISONS, ids=lambda block: block.partition("\n")[0])
def test_the_comparisons_show_real_output(block, tmp_path, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    shutil.copy(ROOT / "examples" / "tagger.py", tmp_path)
    prompt, _, shown = block.partition("\n")
    command = [sys.executable, "-m", *shlex.split(prompt.removeprefix("$ "))]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 1
    assert_shows(done.stderr, shown)


@pytest.mark.parametrize("page", [*PAGES, ROOT / "CONTRIBUTING.md", ROOT / "CHANGELOG.md"], ids=lambda page: page.name)
def test_the_links_lead_somewhere(page):
    for target, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text(encoding="utf-8")):
        path = page.parent / target if target else page
        assert path.exists(), target
        if anchor:
            headings = re.findall(r"^#+ (.*)", path.read_text(encoding="utf-8"), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings]
