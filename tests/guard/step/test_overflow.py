import pytest
import torch

import sapwood as sw
from tests.guard.steps import ORIGIN, assert_same, batch, fault, origin, state_of, training


def scaled(fused, scale, clip=False):
    model, optimizer, _ = training(fused=fused)
    scaler = torch.amp.GradScaler("cpu", init_scale=scale, growth_interval=3)
    scheduler = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: 0.9**step)
    optimizer._opt_called = True  # an overflow at the first step would make the scheduler warn

    def step(batch):
        with torch.autocast("cpu", dtype=torch.float16):
            loss = model(batch)
        scaler.scale(loss.float()).backward()
        if clip:
            scaler.unscale_(optimizer)
            torch.nn.utils.clip_grad_norm_(model.parameters(), 1)
        scaler.step(optimizer)
        scaler.update()
        optimizer.zero_grad()
        scheduler.step()
        return loss

    return model, optimizer, scaler, step


@pytest.mark.parametrize("clip", [False, True])
@pytest.mark.parametrize("fused", [False, True])
class TestScaler:
    def test_routine_overflows_change_nothing(self, fused, clip):
        def run(guarded):
            model, optimizer, scaler, step = scaled(fused, 2.0**20, clip)
            step = sw.Guard(model, optimizer, scaler=scaler)(step) if guarded else step
            scales = [(step(batch()), scaler.get_scale())[1] for _ in range(40)]
            return scales, state_of(model, optimizer, scaler)

        scales, _ = plain = run(False)
        assert any(a < b > c for a, b, c in zip(scales, scales[1:], scales[2:], strict=False))
        assert_same(run(True), plain)

    def test_a_nan_from_the_start_is_found_before_the_scale_collapses(self, fused, clip):
        model, optimizer, scaler, step = scaled(fused, 2.0**16, clip)
        guarded = sw.Guard(model, optimizer, scaler=scaler)(step)
        finding = fault(lambda: [guarded(batch(3)) for _ in range(13)])
        assert origin(finding) == ORIGIN and finding.rows == [3] and scaler.get_scale() == 16

    def test_one_bad_batch_is_skipped_and_the_scaler_goes_on(self, fused, clip):
        model, optimizer, scaler, step = scaled(fused, 2.0**8, clip)
        guard = sw.Guard(model, optimizer, scaler=scaler, on_fault="skip")
        guard(step)(batch())
        before = state_of(model, scaler)
        assert guard(step)(batch(3)) is None and origin(guard.findings[0]) == ORIGIN
        assert_same(state_of(model, scaler), before)
        assert optimizer.state[model.encoder.weight]["step"] == 1 and "made NaN gradients" in str(guard.findings[0])
        guard(step)(batch())
        assert not model.encoder.weight.equal(before[0]["encoder.weight"])
        assert origin(guard.replay(guard.findings[0].core_path, step)) == ORIGIN


@pytest.mark.parametrize("draws", [False, True])
def test_telling_an_overflow_from_a_fault_leaves_no_trace(draws):
    def run(guarded):
        model, optimizer, _ = training()
        scaler = torch.amp.GradScaler("cpu", init_scale=2.0**17, growth_interval=2)
        batches = [batch(rows=rows) for rows in range(4, 44)]
        source, calls, losses = iter(batches) if draws else batches, 0, []

        def step():
            nonlocal calls
            calls += 1
            spike = 1e3 if calls % 9 == 0 else 1
            with torch.autocast("cpu", dtype=torch.float16):
                loss = model(next(source) if draws else source[calls - 1]).float() * spike
            losses.append(loss.item())
            scaler.scale(loss).backward()
            if calls % 2:
                return None
            scaler.unscale_(optimizer)
            norm = torch.nn.utils.clip_grad_norm_(model.parameters(), 1)
            scaler.step(optimizer), scaler.update(), optimizer.zero_grad()
            return None if draws else {"loss": loss.item(), "norm": norm}

        step = sw.Guard(model, optimizer, scaler=scaler)(step) if guarded else step
        for _ in batches:
            step()
        return calls, losses, state_of(model, scaler)

    assert_same(run(True), run(False))
