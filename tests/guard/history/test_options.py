"""Each option on a healthy loop of several updates, under each front end."""

import pytest

from tests.guard.history import clients
from tests.guard.history.runs import Run
from tests.guard.history.test_clients import pytestmark, said  # noqa: F401

OPTIONS = [
    {"on_fault": "skip"},
    {"on_fault": "drop"},
    {"on_fault": "warn"},
    {"max_skips": 0},
    {"keep": 1},
    {"snapshot": True},
    {"every_op": True},
    {"dump_errors": True},
    {"ignore": ["metrics"]},
    {"core_weights": "trainable"},
    {"on_spike": "skip"},
    {"on_spike": None},
    {"rollback": 2},
    {"every_op": True, "snapshot": True, "rollback": 2, "on_fault": "skip"},
]


@pytest.mark.parametrize("options", OPTIONS, ids=str)
def test_the_decorator(options, caplog):
    guarded, plain = Run(**options), Run(guarded=False)
    assert guarded.train(range(5)) == plain.train(range(5)) and guarded.weights() == plain.weights()
    assert len(guarded.guard.history) == 5 and not said(caplog)


@pytest.mark.parametrize("options", OPTIONS, ids=str)
@pytest.mark.parametrize("client", clients.CLIENTS.values(), ids=clients.CLIENTS)
def test_the_watch_and_the_frameworks(client, options, tmp_path, caplog):
    weights, guard = clients.train(client, tmp_path, clients.samples(5), options)
    assert weights == clients.train(client, tmp_path, clients.samples(5), None)[0]
    assert len(guard.history) == 5 and not guard.findings and not said(caplog)
