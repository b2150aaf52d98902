import io
import logging
import re
import resource
import subprocess
import sys
import threading

import fsspec
import pytest
from rich.console import Console
from rich.live import Live
from tqdm import tqdm

from sapwood.run import log_to
from tests.store import new_store

logger = logging.getLogger("train")


@pytest.fixture
def path(tmp_path):
    return tmp_path / "new" / "train.log"


def lines(path):
    """Each line of the file without its time, which it must have."""
    found = [re.fullmatch(r"\d{4}-\d\d-\d\d \d\d:\d\d:\d\d,\d{3} (.*)", line) for line in path.read_text().splitlines()]
    return [match[1] for match in found]


def messages(path):
    return [line.partition(": ")[2] for line in lines(path)]


def test_records_and_printed_lines_in_order(path, capsys):
    with log_to(path, "INFO"):
        logger.debug("hidden")
        logger.info("loss %.1f", 0.5)
        print("100%", "done", end="")
        print("\ntwo\tcells\r")
        logger.warning("two\nlines \x1b[2J")
        sys.stderr.writelines(["é", "\n"])
        print("unfinished", end="")
    assert lines(path) == [
        "INFO train: loss 0.5",
        "PRINT stdout: 100% done",
        "PRINT stdout: two\tcells",
        r"WARNING train: two\nlines \x1b[2J",
        "PRINT stderr: é",
        "PRINT stdout: unfinished",
    ]
    out, err = capsys.readouterr()
    assert out == "100% done\ntwo\tcells\r\nunfinished"
    assert (err.count("INFO train: loss 0.5"), err.count("two\nlines \\x1b[2J")) == (1, 1)


def test_an_earlier_log_is_appended_to_even_if_it_was_cut(path):
    with log_to(path):
        print("one")
    path.write_bytes(path.read_bytes()[:-2])
    with log_to(path, capture_print=False):
        print("passed over")
        logger.info("two")
    assert messages(path) == ["on", "two"]


def test_a_second_call_takes_over_and_doubles_nothing(path, tmp_path, capsys):
    with log_to(path):
        with log_to(path, "Debug"):
            logger.debug("one")
            print("two")
        with log_to(tmp_path / "other.log"):
            logger.info("three")
        logger.debug("hidden")
        logger.info("four")
    assert (messages(path), messages(tmp_path / "other.log")) == (["one", "two", "four"], ["three"])
    assert len("".join(capsys.readouterr()).splitlines()) == 4


def test_closing_undoes_all_in_any_order_and_after_errors(path, tmp_path):
    def settings():
        return sys.stdout, sys.stderr, logging.root.level, list(logging.root.handlers)

    before = settings()
    first, second = log_to(path, "debug"), log_to(path)
    kept = sys.stdout
    with pytest.raises(ValueError, match=r"level: expected one of .*debug, info.* found 'loud'"):
        log_to(path, "loud")
    with pytest.raises(IsADirectoryError):
        log_to(tmp_path)
    print("still on")
    first.close(), second.close(), second.close()
    print("off", file=kept)
    assert settings() == before
    assert messages(path) == ["still on"]


@pytest.mark.parametrize("made", ["before", "after"])
def test_the_users_console_handler_stays_and_is_not_doubled(path, capsys, made):
    handler = logging.StreamHandler(sys.stdout)
    logging.root.addHandler(handler)
    try:
        with log_to(path):
            if made == "after":
                handler.setStream(sys.stdout)
            logger.info("once")
        assert handler in logging.root.handlers
    finally:
        logging.root.removeHandler(handler)
    assert capsys.readouterr() == ("once\n", "")
    assert messages(path) == ["once"]


def test_stdout_is_still_a_stream(path, capfd):
    real = sys.stdout
    with log_to(path):
        assert (sys.stdout.fileno(), sys.stdout.isatty(), sys.stdout.encoding) == (real.fileno(), False, real.encoding)
        assert isinstance(sys.stdout, io.TextIOBase)
        assert sys.stdout.write("ab") == 2
        sys.stdout.flush()
        sys.stdout.buffer.write(b"c")
        subprocess.run(["echo", "d"], stdout=sys.stdout, check=True)
    assert capfd.readouterr().out == "abcd\n"


def test_progress_bars_do_not_flood_the_file(path):
    with log_to(path):
        for _ in tqdm(range(20), "alone", mininterval=0):
            pass
        for _ in tqdm(range(20), "outer", mininterval=0):
            for _ in tqdm(range(20), "inner", mininterval=0, leave=False):
                pass
        for step in range(50):
            print(f"step {step}", end="\r")
        print()
        with Live(console=Console(force_terminal=True, file=sys.stdout), auto_refresh=False) as live:
            for step in range(50):
                live.update(f"row {step}\nrow {step}", refresh=True)
        print("12\b\b34")
    found = messages(path)
    assert found[-1] == "34"
    assert len(found) <= 7
    assert "step 49" in found
    assert any(line.startswith("alone: 100%") for line in found)


def test_threads_do_not_mix_their_lines(path):
    barrier = threading.Barrier(4)

    def chatter(name):
        for number in range(20):
            print(name, end=" ")
            barrier.wait()
            print(number)

    with log_to(path):
        threads = [threading.Thread(target=chatter, args=(name,)) for name in "abcd"]
        [thread.start() for thread in threads], [thread.join() for thread in threads]
    assert sorted(messages(path)) == sorted(f"{name} {number}" for name in "abcd" for number in range(20))


def test_the_launcher_tells_the_rank(path, monkeypatch):
    monkeypatch.setenv("RANK", "3")
    with log_to(path):
        print("mine")
    assert [file.name for file in path.parent.iterdir()] == ["train.rank3.log"]


def test_a_url():
    for word in ("one", "two"):
        with log_to("memory://test_logs/train.log"):
            print(word)
    assert re.findall(rb"stdout: (.*)\n", fsspec.filesystem("memory").cat("test_logs/train.log")) == [b"one", b"two"]


@pytest.mark.skipif(sys.platform != "linux", reason="needs /dev/full")
def test_a_full_disk_is_said_once_and_stops_nothing(capsys):
    with log_to("/dev/full"):
        print("one"), print("two")
    out, err = capsys.readouterr()
    assert (out, err.count("cannot write to the log /dev/full")) == ("one\ntwo\n", 1)


@pytest.mark.skipif(sys.platform != "linux", reason="needs /dev/full")
def test_a_full_disk_that_also_holds_stderr_stops_nothing():
    script = "import logging, sapwood; sapwood.run.log_to('/dev/full'); logging.info('one'); print('went on')"
    with open("/dev/full", "w") as full:
        done = subprocess.run([sys.executable, "-c", script], stdout=subprocess.PIPE, stderr=full, text=True)
    assert done.stdout == "went on\n"


@pytest.mark.parametrize(("room", "torn"), [(0, 0), (20, 1)])
def test_when_a_full_disk_has_room_again_the_next_record_starts_a_line(path, capsys, room, torn):
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    with log_to(path):
        logger.info("one")
        resource.setrlimit(resource.RLIMIT_FSIZE, (path.stat().st_size + room, limits[1]))
        try:
            logger.info("two"), logger.info("lost")
        finally:
            resource.setrlimit(resource.RLIMIT_FSIZE, limits)
        logger.info("three")
    assert [line[24:] for line in path.read_text().splitlines()] == [
        "INFO train: one",
        *[""] * torn,
        "INFO train: three",
    ]
    assert capsys.readouterr().err.count("cannot write to the log") == 1


@pytest.mark.parametrize("append", ["works", "overwrites", "is refused"])
def test_a_restart_keeps_the_earlier_lines_on_any_store(append):
    store, folder = new_store()
    store.appends = append == "works"
    store.modes -= {"ab"} if append == "is refused" else set()
    for word in ("one", "two", "three"):
        with log_to(f"{folder}/train.log"):
            print(word)
    [log] = store.objects.values()
    assert re.findall(rb"stdout: (.*)\n", log) == [b"one", b"two", b"three"]
