"""The rules that keep the tree readable: imports run one way, and some things exist once."""

import ast
import graphlib
import re
from pathlib import Path

import pytest

import sapwood

ROOT = Path(sapwood.__file__).parent
SOURCES = {path.relative_to(ROOT).as_posix(): path.read_text(encoding="utf-8") for path in ROOT.rglob("*.py")}

BASE = {path.stem for path in ROOT.glob("_[a-z]*.py")} | {"_torch"}
LAYERS = [
    BASE,
    {"tree"},
    {"data", "space", "_state", "_finite", "_observe"},
    {"_loop"},
    {"program", "run"},
    {"guard"},
    {"integrations", "watching"},
    {"checks", "diff"},
    {"cli"},
    {"__main__"},
]
"""A package imports only from the layers before its own."""


def imports(source):
    """Every name that a file imports, inside functions and for type checkers too."""
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            assert node.level == 0
            yield from (f"{node.module}.{alias.name}" for alias in node.names)


def file_of(name):
    """The file that an imported name of Sapwood's comes from."""
    parts = name.split(".")[1:]
    stems = ["/".join(parts[:count]) for count in range(len(parts), 0, -1)]
    candidates = [file for stem in stems for file in (f"{stem}.py", f"{stem}/__init__.py")]
    return next((file for file in candidates if file in SOURCES), "__init__.py")


def package_of(file):
    return re.split(r"[/.]", file)[0]


IMPORTED = {file: {file_of(n) for n in imports(text) if n.split(".")[0] == "sapwood"} for file, text in SOURCES.items()}

TORCHS = {file for file in SOURCES if package_of(file) == "_torch"}


def files_with(pattern):
    return {name for name, source in SOURCES.items() if re.search(pattern, source)}


@pytest.mark.parametrize("file", sorted(SOURCES.keys() - {"__init__.py"}))
def test_imports_run_one_way(file):
    package = package_of(file)
    layer = next(index for index, packages in enumerate(LAYERS) if package in packages)
    allowed = BASE.union({package}, *LAYERS[:layer])
    if package == "cli":  # the command is a user of the root's names
        allowed.add("__init__")
    assert {package_of(other) for other in IMPORTED[file]} <= allowed


def test_no_files_import_each_other_in_a_circle():
    graphlib.TopologicalSorter(IMPORTED).prepare()


def is_private(name):
    return name.startswith("_") and not name.endswith("__")


def own_names(file):
    """The names that a file gives to functions, classes, variables and attributes."""
    nodes = list(ast.walk(ast.parse(SOURCES[file])))
    stored = [node for node in nodes if isinstance(getattr(node, "ctx", None), ast.Store)]
    names = {node.name for node in nodes if isinstance(node, ast.FunctionDef | ast.ClassDef)}
    return names | {getattr(node, "id", None) or getattr(node, "attr", "") for node in stored if on_self(node)}


def on_self(node):
    return not isinstance(node, ast.Attribute) or getattr(node.value, "id", None) == "self"


def test_no_file_uses_the_underscore_names_of_another():
    owned = {file: set(filter(is_private, own_names(file))) for file in SOURCES}
    everyones = set().union(*owned.values())
    for file in SOURCES.keys() - TORCHS:  # whose underscore names are torch's
        used = {node.attr for node in ast.walk(ast.parse(SOURCES[file])) if isinstance(node, ast.Attribute)}
        used |= {name.rpartition(".")[2] for name in imports(SOURCES[file]) if name.startswith("sapwood.")}
        assert not (used & everyones) - owned[file] - set().union(*LAYERS), file


def test_frameworks_are_imported_by_their_integrations_alone():
    for framework in ("transformers", "lightning"):
        users = {name for name, source in SOURCES.items() if any(m.split(".")[0] == framework for m in imports(source))}
        assert users == {f"integrations/{framework}.py"}


def test_private_torch_names_are_in_one_package():
    imported = {name for name, source in SOURCES.items() for m in imports(source) if re.match(r"torch\b.*\._", m)}
    assert imported | files_with(r"\btorch(\.\w+)*\._[a-zA-Z]") <= TORCHS


def test_one_dispatch_mode_and_one_atomic_writer():
    assert files_with(r"def __torch_dispatch__") == {"_observe/mode.py"}
    assert files_with(r"os\.(replace|rename|link)\(") == {"_files.py"}
