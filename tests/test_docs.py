"""The manual's examples run, each page in one namespace, and its links lead somewhere."""

import re
import runpy
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", page.read_text(encoding="utf-8"), re.MULTILINE | re.DOTALL)


@pytest.mark.filterwarnings(
    "ignore::UserWarning:(?!sapwood)", "ignore::lightning.fabric.utilities.warnings.PossibleUserWarning"
)
@pytest.mark.parametrize("page", [page for page in PAGES[1:] if blocks(page, "python")], ids=lambda page: page.name)
def test_the_examples_run(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("train.py").write_text("\n".join(blocks(page, "python")), encoding="utf-8")
    runpy.run_path("train.py", run_name="__main__")


@pytest.mark.parametrize("command", ["run", "check"])
def test_the_readme_shows_real_output(command, tmp_path):
    (tmp_path / "train.py").write_text(*blocks(PAGES[0], "python"), encoding="utf-8")
    prompt = f"$ sapwood {command} train.py\n"
    (shown,) = [block.removeprefix(prompt) for block in blocks(PAGES[0], "text") if block.startswith(prompt)]
    done = subprocess.run([sys.executable, "-m", *prompt.split()[1:]], cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 1 and shown in done.stdout + done.stderr


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_the_links_lead_somewhere(page):
    for target, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text(encoding="utf-8")):
        path = page.parent / target if target else page
        assert path.exists(), target
        if anchor:
            headings = re.findall(r"^#+ (.*)", path.read_text(encoding="utf-8"), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings]
