"""The guard's cases, with the step untouched inside a watch."""

import inspect

import pytest

import sapwood as sw
from tests.guard.test_cases import ALL, name_of, pytestmark  # noqa: F401


def first_finding(case, **options):
    model, _, step, batches = case()
    expected = case.raises if isinstance(case.raises, tuple) else filter(None, [case.raises])
    with (
        pytest.raises((sw.NonFiniteError, *expected, StopIteration)),
        sw.watch(snapshot=case.phase == "optimizer", core_dir=None, **options) as guard,
    ):
        for batch in batches:
            step(batch)
        raise StopIteration
    return next(iter(guard.findings), None), model


@pytest.mark.parametrize("case", ALL, ids=name_of)
def test_names_the_origin_and_keeps_the_weights(case):
    finding, model = first_finding(case)
    if case.phase is None:
        assert finding is None
        return
    assert finding.reproduced and not any(parameter.isnan().any() for parameter in model.parameters())
    assert not case.rows or finding.rows == case.rows
    if case.born_step < case.bad_step and finding.phase == "state":
        assert finding.leaf
    elif case.phase == "input":
        assert (finding.phase, finding.leaf) == ("input", case.leaf)
    else:
        assert finding.op in case.ops and finding.phase in (case.phase, case.also)
        assert (finding.file, finding.line) == (inspect.getsourcefile(case.__wrapped__), case.line)
        assert finding.module == case.module
