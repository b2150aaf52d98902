"""Each message names Sapwood, starts on a line of its own, and appears once."""

import contextlib
import logging

import pytest

from sapwood import Finding, _messages


@contextlib.contextmanager
def root_handlers(*handlers):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(logging.getLogger(), "handlers", list(handlers))
        yield


@pytest.mark.parametrize("text", ["it spiked", "Sapwood: it spiked"])
def test_without_logging_set_up(text, capsys):
    with root_handlers():
        logging.getLogger("sapwood").warning(text)
    assert capsys.readouterr().err == "\nSapwood: it spiked\n"


def test_a_programs_own_handlers_show_it_alone(capsys):
    with root_handlers(logging.StreamHandler()):
        _messages.logger.warning("it spiked")
    assert capsys.readouterr().err == "it spiked\n"


def test_under_the_command_it_is_on_the_console_once_and_in_the_scripts_file(capsys, tmp_path):
    with contextlib.closing(logging.FileHandler(tmp_path / "log")) as file:
        with root_handlers(logging.StreamHandler(), file), _messages.on_the_console():
            _messages.logger.warning("it spiked")
        assert _messages.logger.propagate
    assert capsys.readouterr().err == "\nSapwood: it spiked\n" and (tmp_path / "log").read_text() == "it spiked\n"


def test_a_finding_is_shown_by_the_rank_at_fault(capsys):
    with root_handlers():
        for rank in range(3):
            _messages.logger.warning("skipped: %s", Finding(1, rank, reproduced=True, headline=f"on {rank}"))
    assert capsys.readouterr().err == "\nSapwood: skipped: on 0\n"
