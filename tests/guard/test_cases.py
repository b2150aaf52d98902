import inspect
import re

import pytest
import torch

import sapwood as sw
from tests.guard import cases, more_cases, more_raising_cases, raising_cases, recalled_cases, reported_cases

pytestmark = pytest.mark.filterwarnings("ignore:std.*degrees of freedom", "ignore:invalid value encountered")

RAISING = raising_cases.CASES + more_raising_cases.CASES
ALL = cases.CASES + reported_cases.CASES + recalled_cases.CASES + RAISING


def name_of(case):
    return case.name


def run(case, **options):
    model, optimizer, step, batches = case()
    guard = sw.Guard(model, optimizer, snapshot=case.phase == "optimizer", **options)
    guarded, raises = guard(step), case.raises or ()
    for batch in batches:
        before = [p.detach().clone() for p in model.parameters() if not torch.nn.parameter.is_lazy(p)]
        try:
            guarded(batch)
        except sw.NonFiniteError as error:
            return error.finding, model, before
        except raises as error:
            (finding,) = guard.findings
            assert str(finding) in error.__notes__[0] and finding.error == type(error).__name__
            return finding, model, before
    return None, model, before


def assert_right(case, every_op):
    finding, model, before = run(case, every_op=every_op)
    if case.phase is None:
        assert finding is None
        return None
    assert finding.reproduced and case.born_step <= finding.step <= case.bad_step and finding.core_path
    assert not any(t.float().isnan().any() or t.float().isposinf().any() for t in model.buffers())
    intact = all(map(torch.equal, model.parameters(), before))
    assert intact or (finding.weights == "updated" and all(p.isfinite().all() for p in model.parameters()))
    assert not case.says or re.search(case.says, str(finding))
    assert not case.rows or every_op or finding.rows == case.rows
    if case.born_step < finding.step:
        assert (finding.phase, finding.leaf) == ("state", "h")
    elif case.phase == "input":
        assert (finding.phase, finding.leaf) == ("input", case.leaf) and set(finding.rows) >= set(case.rows)
    else:
        assert finding.op in case.ops and finding.phase in (case.phase, case.also)
        assert (finding.file, finding.line) == (inspect.getsourcefile(case.__wrapped__), case.line)
        assert finding.module == case.module
    return finding


@pytest.mark.parametrize("case", ALL, ids=name_of)
def test_names_the_origin_keeps_the_weights_and_leaves_a_core_that_fails_again(case):
    if (finding := assert_right(case, every_op=False)) is None:
        return
    core = sw.Core.load(finding.core_path)
    model, optimizer, step, _ = case()
    if case.raises and finding.error:
        with pytest.raises(case.raises):
            sw.Guard(model, optimizer).replay(core, step)
        return
    again = sw.Guard(model, optimizer).replay(core, step)
    assert (again.phase, again.op, again.line, again.leaf) == (finding.phase, finding.op, finding.line, finding.leaf)
    if core.operator is not None:
        assert not all(output.to(torch.complex64).isfinite().all() for output in sw.tree.leaves(core.rerun_op()))


@pytest.mark.parametrize("case", cases.CASES + reported_cases.CASES + raising_cases.CASES, ids=name_of)
def test_every_op_names_the_same_origin(case):
    assert_right(case, every_op=True)


@pytest.mark.parametrize(
    ("case", "because", "fix"),
    [
        (cases.sqrt_of_zero_distance, "was 0 at [3], where the slope of sqrt is infinite", "sq.clamp_min(eps).sqrt()"),
        (cases.acos_at_one, "was 1 at [4], where the slope of acos", "cos.clamp(-1 + eps, 1 - eps).acos()"),
        (cases.fully_masked_attention_row, "a row was fully masked", "finfo(dtype).min"),
        (cases.inplace_on_view_of_batch, "0/0 at [2, 0], [2, 1], [2, 2]", "clamp_min(eps)"),
        (cases.autocast_fp16_overflow, "overflowed float16 (largest value 65504) at [4, 0]", "bfloat16"),
        (cases.all_targets_ignored, "mean over no targets", 'reduction="sum"'),
        (cases.where_unselected_nan, "hides that in the forward pass", "mask the input"),
        (cases.adam_eps_underflow_fp16, "eps = 1e-08 rounds to 0 in float16", "eps=1e-4"),
        (
            cases.log_zero_times_zero,
            "was 0 at [1, 1], where log is infinite",
            "F.logsigmoid(-z) for log(1 - sigmoid(z))",
        ),
        (cases.entropy_zero_times_inf, "0 * -Inf at [2, 3]", "masked positions"),
        (cases.empty_partly_filled, "never written", "torch.zeros"),
        (cases.eigh_repeated_eigenvalues, "eigenvalues", "noise"),
        (more_cases.mean_of_nothing_selected, "mean of an empty tensor", "max(x.numel(), 1)"),
        (more_cases.eps_lost_in_a_half_normalise, "eps = 1e-12 rounds to 0 in float16", "float32"),
        (more_cases.the_target_is_a_masked_class, "held a masked value", "out of the targets"),
        (more_cases.ctc_target_longer_than_its_input, "no alignment", "zero_infinity=True"),
    ],
    ids=lambda value: getattr(value, "name", ""),
)
def test_common_causes_have_a_reason_and_a_fix(case, because, fix):
    finding, _, _ = run(case, core_dir=None)
    assert because in finding.because and fix in finding.fix


def test_a_custom_backward_shows_its_own_line_too():
    finding, _, _ = run(cases.custom_function_backward)
    assert "Gate.apply(h)" in str(finding) and "ctx.saved_tensors[0].exp()" in str(finding)


@pytest.mark.parametrize(
    "case",
    [cases.rnn_state_carried_over, more_cases.a_float8_buffer_overflows, recalled_cases.ranking_gain_of_a_click_count],
    ids=name_of,
)
def test_the_learning_rate_is_not_blamed_for_a_value_that_the_weights_were_not_seen_to_make(case):
    finding, _, _ = run(case, core_dir=None)
    assert "learning rate" not in finding.fix and "diverged" not in finding.headline and finding.diverged_since is None


@pytest.mark.parametrize(
    "case", [cases.eigh_repeated_eigenvalues, raising_cases.cholesky_of_empty_component], ids=name_of
)
def test_a_first_dimension_that_is_no_batchs_has_no_rows(case):
    assert run(case, core_dir=None)[0].samples == ("every row fails on its own, so no sample is to blame",)
