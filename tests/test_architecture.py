"""The rules that keep the tree readable: imports run one way, and some things exist once."""

import ast
import re
from pathlib import Path

import pytest

import sapwood

ROOT = Path(sapwood.__file__).parent
SOURCES = {path.relative_to(ROOT).as_posix(): path.read_text(encoding="utf-8") for path in ROOT.rglob("*.py")}

BASE = {"_files", "_ranks", "_torch"}
MAY_IMPORT = {name: set() for name in BASE} | {"tree": BASE}
MAY_IMPORT |= {name: BASE | {"tree"} for name in ("data", "space", "program", "run")}
MAY_IMPORT |= {"guard": BASE | {"tree", "program", "run"}}
MAY_IMPORT |= {name: MAY_IMPORT["guard"] | {"guard"} for name in ("cli", "integrations")} | {"__main__": {"cli"}}


def imports(source):
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            assert node.level == 0
            yield from (f"{node.module}.{alias.name}" for alias in node.names)


def files_with(pattern):
    return {name for name, source in SOURCES.items() if re.search(pattern, source)}


@pytest.mark.parametrize("name", sorted(SOURCES.keys() - {"__init__.py"}))
def test_imports_run_one_way(name):
    package = re.split(r"[/.]", name)[0]
    used = {module.split(".")[1] for module in imports(SOURCES[name]) if module.startswith("sapwood.")}
    if package == "cli":  # the command is a user of the root's names
        used &= MAY_IMPORT.keys()
    assert used <= MAY_IMPORT[package] | {package}


def test_frameworks_are_imported_by_their_integrations_alone():
    for framework in ("transformers", "lightning"):
        users = {name for name, source in SOURCES.items() if any(m.split(".")[0] == framework for m in imports(source))}
        assert users == {f"integrations/{framework}.py"}


def test_private_torch_names_are_in_one_file():
    imported = {name for name, source in SOURCES.items() for m in imports(source) if re.match(r"torch\b.*\._", m)}
    assert imported | files_with(r"\btorch(\.\w+)*\._[a-zA-Z]") == {"_torch.py"}


def test_one_dispatch_mode_and_one_atomic_writer():
    assert files_with(r"def __torch_dispatch__") == {"program/watch.py"}
    assert files_with(r"os\.(replace|rename|link)\(") == {"_files.py"}
