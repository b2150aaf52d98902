"""The launcher, against `python` itself. A command that only opens and closes a block stands in for the real ones."""

import os
import shutil
import signal
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest

import sapwood

pytestmark = pytest.mark.slow

COMMAND = '''"""Run a script in a block."""
import contextlib, os, sys
from sapwood.cli import main, script

def configure(parser):
    parser.add_argument("--steps")
    parser.add_argument("--stop", action="store_true")
    parser.add_argument("--refuse", action="store_true")
    script.add_arguments(parser)

@contextlib.contextmanager
def block(args):
    if args.refuse:
        raise ValueError("no such option")
    if "torch" in sys.modules:
        from sapwood import Guard
    os.environ["BLOCK"] = "open"
    try:
        with contextlib.suppress(*[LookupError] * args.stop):
            yield
    finally:
        with open("closed", "a") as file:
            file.write("x")

def run(args):
    return script.run(args, block(args))

main._COMMANDS["launch"] = sys.modules[__name__]
'''

FACTS = """
import atexit, pickle, sys
class Thing: pass
print(__name__, __file__, __package__, __spec__ and __spec__.name, type(__loader__).__name__, __cached__, __doc__)
print(sorted(globals()), type(__builtins__), sys.argv, sys.path, sys.stdout.errors, "torch" in sys.modules)
atexit.register(lambda: print(type(pickle.loads(pickle.dumps(Thing()))) is Thing, sys.argv))
"""

LOADER = """
import sys, torch
class Squares(torch.utils.data.Dataset):
    def __len__(self): return 4
    def __getitem__(self, index): return index * index
if __name__ == "__main__":
    for method in ("fork", "spawn"):
        print(list(torch.utils.data.DataLoader(Squares(), 2, num_workers=1, multiprocessing_context=method)))
"""

AS_MODULE = ("-m", "launcher", "launch")
AS_COMMAND = ("tools/launcher.py", "launch")


@pytest.fixture(autouse=True)
def _in_a_folder_with_the_command(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write("tools/command.py", COMMAND)
    write("tools/launcher.py", "import sys, command\nif __name__ == '__main__':\n    sys.exit(command.main.main())")
    monkeypatch.setenv("PYTHONPATH", os.pathsep.join([str(Path(sapwood.__file__).parents[1]), str(tmp_path / "tools")]))


def write(name, text):
    Path(name).parent.mkdir(parents=True, exist_ok=True)
    Path(name).write_text(text, encoding="utf-8")


def python(*words):
    done = subprocess.run([sys.executable, *words], capture_output=True, text=True, timeout=200)
    errors = "".join(line for line in done.stderr.splitlines(True) if "<frozen runpy>" not in line)
    return done.returncode, done.stdout, errors


def same_as_python(*words, launcher=AS_MODULE, flags=()):
    expected = python(*flags, *words)
    assert python(*flags, *launcher, *words) == expected
    assert Path("closed").read_text() == "x"
    return expected


@pytest.mark.parametrize("launcher", [AS_MODULE, AS_COMMAND], ids=["module", "command"])
@pytest.mark.parametrize("flags", [(), ("-P",)], ids=["", "safe path"])
@pytest.mark.parametrize("target", ["app/train.py", "./link.py", "app", "app.zip", "-m app", "-m app.train"])
def test_a_script_finds_what_python_gives_it(target, launcher, flags):
    write("app/train.py", FACTS)
    write("app/__main__.py", FACTS)
    Path("link.py").symlink_to("app/train.py")
    with zipfile.ZipFile("app.zip", "w") as archive:
        archive.writestr("__main__.py", FACTS)
    status, out, _ = same_as_python(*target.split(), "a", launcher=launcher, flags=flags)
    assert (status == 0 and "True [" in out) or (flags and "-m" in target)


@pytest.mark.parametrize("target", ["train.py", "-m train"])
@pytest.mark.parametrize("words", ["--steps 3 --stop", "-h", "--st=1 --version", "-- -m x --", "-model -1"])
def test_all_after_the_script_is_the_scripts(target, words):
    write("train.py", "import sys; print(sys.argv[1:])")
    assert python(*AS_MODULE, "--steps", "2", *target.split(), *words.split()) == (0, f"{words.split()}\n", "")


@pytest.mark.parametrize("target", ["train.py", "-m train"])
@pytest.mark.parametrize(
    ("source", "status"),
    [
        ("raise SystemExit", 0),
        ("raise SystemExit(3)", 3),
        ("raise SystemExit('no data')", 1),
        ("open('missing')", 1),
        ("import missing", 1),
        ("raise BrokenPipeError", 1),
        ("def f():\n    error = ValueError('x')\n    error.add_note('a note')\n    raise error\nf()", 1),
        ("try:\n    1 / 0\nexcept Exception as error:\n    raise KeyError(1) from error", 1),
        ("import sys\nsys.excepthook = lambda *error: print(error[2].tb_lineno > 0, sys.exc_info())\n1 / 0", 1),
        ("import sys\nsys.stdout.close()", 0),
        ("import warnings\nwarnings.warn('old', DeprecationWarning)", 0),
        ("import atexit, signal\natexit.register(print, 'end')\nsignal.raise_signal(signal.SIGINT)", -signal.SIGINT),
        ("import signal, sys\nsignal.signal(15, lambda *_: sys.exit(7))\nsignal.raise_signal(15)", 7),
    ],
)
def test_it_ends_as_python_does(source, status, target):
    write("train.py", source)
    assert same_as_python(*target.split())[0] == status


def test_a_signal_kills_it():
    write("train.py", "import signal\nsignal.raise_signal(signal.SIGTERM)")
    assert python(*AS_MODULE, "train.py") == python("train.py") == (-signal.SIGTERM, "", "")


@pytest.mark.parametrize("source", [b"def f(:\n", b"# coding: latin-1\nprint('\xe9')", b"\xef\xbb\xbfprint(1)\r\n"])
def test_source_is_read_as_python_reads_it(source):
    Path("train.py").write_bytes(source)
    same_as_python("train.py")


def test_what_is_missing_is_named():
    assert python(*AS_MODULE, "trian.py") == (2, "", "sapwood: can't open file 'trian.py': no such file or folder\n")
    assert "No module named trian" in same_as_python("-m", "trian")[2]
    assert "required: SCRIPT" in python(*AS_MODULE)[2]


def test_sapwoods_frames_are_left_out():
    write("train.py", "from sapwood._text import printable\nprintable(None)")
    errors = python(*AS_MODULE, "train.py")[2]
    assert errors.count("File") == 1 and 'train.py", line 2' in errors and "AttributeError" in errors


def test_the_block_may_end_the_script_quietly():
    write("train.py", "raise KeyError")
    assert python(*AS_MODULE, "--stop", "train.py") == (0, "", "")


def test_an_error_of_the_block_is_the_commands_own():
    write("torch.py", "")
    write("train.py", "try:\n    import torch\nexcept Exception:\n    pass\nprint('went on')")
    assert python(*AS_MODULE, "--refuse", "train.py") == (1, "", "sapwood launch: no such option\n")


@pytest.mark.parametrize("first", ["import torch", "from sapwood import Guard"])
def test_variables_that_the_script_sets_reach_torch(first, monkeypatch):
    monkeypatch.setenv("OMP_NUM_THREADS", "2")
    lines = ["import importlib.util, os", "importlib.util.find_spec('torch')", "os.environ['OMP_NUM_THREADS'] = '1'"]
    lines += [first, "block = os.environ['BLOCK']", "import torch", "print(block, torch.get_num_threads())"]
    write("train.py", "\n".join(lines))
    assert python(*AS_MODULE, "train.py") == (0, "open 1\n", "")


@pytest.mark.parametrize(("launcher", "target"), [(AS_MODULE, "train.py"), (AS_COMMAND, "-m train")])
def test_workers_start_by_fork_and_by_spawn(launcher, target):
    write("train.py", LOADER)
    assert python(*launcher, *target.split())[:2] == (0, "[tensor([0, 1]), tensor([4, 9])]\n" * 2)
    assert Path("closed").read_text() == "x"


@pytest.mark.parametrize("target", ["train.py", "-- train.py", "-m train"])
@pytest.mark.parametrize("flag", ["--local_rank=0", "--local-rank=11"])
def test_a_launchers_local_rank_reaches_the_script(flag, target):
    write("train.py", "import sys; print(*sys.argv[1:])")
    words = ["-m", "launcher", flag, "launch", "--steps=2", *target.split(), "--epochs=3"]
    assert python(*words) == (0, f"{flag} --epochs=3\n", "")


def test_a_local_rank_is_refused_where_there_is_no_script():
    status, _, errors = python("-m", "launcher", "--local_rank=0", "show", "a-core")
    assert status == 2 and "unrecognized arguments: --local_rank=0" in errors


def write_modules(folder, names):
    for name in names:
        write(f"{folder}/{name}.py", f"print('loaded the local {name}')\nLOCAL = True")


@pytest.mark.parametrize("folder", [".", "app"])
def test_a_script_gets_its_own_modules_though_the_command_has_imported_their_namesakes(folder):
    names = ["argparse", "dataclasses", "json", "locale", "logging", "random", "shlex", "shutil", "subprocess"]
    write_modules(folder, names)
    write(f"{folder}/train.py", "".join(f"import {name}; print(hasattr({name}, 'LOCAL'))\n" for name in names))
    assert "loaded the local json" in same_as_python(f"{folder}/train.py")[1]


def test_an_exit_handler_gets_the_scripts_module_too():
    write_modules("app", ["statistics"])
    write("app/train.py", "import atexit\n@atexit.register\ndef end():\n    from statistics import LOCAL")
    assert same_as_python("app/train.py") == (0, "loaded the local statistics\n", "")


def test_import_is_left_alone_if_no_file_hides_a_module():
    write_modules(".", ["utils", "test", "datasets"])
    write("code/notes.txt", "a folder that is no package")
    write("train.py", "import importlib; print(__import__, importlib.import_module.__module__)")
    same_as_python("train.py")


SPAWNING = """
import multiprocessing, statistics
from sapwood.cli import shadows
if __name__ == "__main__":
    from sapwood.guard.history import spikes
    child = multiprocessing.get_context("spawn").Process(target=shadows.carried(bool), args=(spikes.Spike,))
    child.start()
    child.join()
    print(child.exitcode, statistics.LOCAL)
"""


def test_a_spawned_process_keeps_the_modules_apart_too():
    write("app/statistics.py", "LOCAL = True")
    write("app/train.py", SPAWNING)
    assert python(*AS_MODULE, "app/train.py") == (0, "0 True\n", "")


BY_HAND = """
import importlib, sys, torch
torch.manual_seed(0)
early = sys.argv[1:]
def load():
    print([importlib.import_module(name).LOCAL for name in early])
load()
model = torch.nn.Linear(2, 1)
for value in (1.0, 1.0, 0.0):
    model.zero_grad()
    (model(torch.ones(4, 2)) * value).square().sqrt().sum().backward()
    load()
    with torch.no_grad():
        for parameter in model.parameters():
            parameter -= 0.1 * parameter.grad
"""

NOTING_IMPORTS = """
import atexit, sys
class Noting:
    def find_spec(self, name, *_):
        asked.add(name.partition(".")[0])
asked = set()
sys.meta_path.insert(0, Noting())
@atexit.register
def write():
    asked.update(name for name, module in list(sys.modules.items()) if getattr(module, "__spec__", None))
    open("asked", "w").write(" ".join(asked))
"""


def modules_asked_for(*words):
    python(*words)
    return set(Path("asked").read_text().split())


@pytest.mark.slow
def test_every_module_that_only_sapwood_imports_may_be_beside_the_script():
    """The script makes no optimizer, so that torch's compiler is among what only Sapwood loads."""
    pytest.importorskip("pygraphviz")
    write("train.py", NOTING_IMPORTS + BY_HAND)
    commands = [("-m", "sapwood", "run"), ("-m", "sapwood", "check")]
    asked = set().union(*(modules_asked_for(*command, "train.py") for command in commands))
    names = (asked | {"executing", "rich"}) - modules_asked_for("train.py") - {"sapwood"}
    names = sorted(name for name in names if name.isidentifier() and not name.startswith("_"))
    # Torch's compiler imports tabulate at exit on its own behalf, and pydantic_core's Rust code imports itself.
    names = [name for name in names if name not in {*sys.builtin_module_names, "runpy", "tabulate", "pydantic_core"}]
    assert {"statistics", "profile", "jinja2", "pydantic"} <= set(names)
    write("train.py", BY_HAND)
    reports = []
    for command in commands:
        shutil.rmtree("cores", ignore_errors=True)
        reports.append(python(*command, "train.py"))
    assert "backward of sqrt" in reports[0][2] and ".html to see step" in reports[0][2]
    write_modules(".", names)
    for command, expected in zip(commands, reports, strict=True):
        shutil.rmtree("cores", ignore_errors=True)
        assert python(*command, "train.py") == expected
        shutil.rmtree("cores", ignore_errors=True)
        status, out, errors = python(*command, "train.py", *names)
        assert (status, errors) == (expected[0], expected[2])
        assert out.count("loaded the local") == len(names) and out.count(f"{[True] * len(names)}") >= 3
