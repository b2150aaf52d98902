"""More steps in the form of `cases.py`, of kinds that no public report gave. The origins are model-labelled."""

import numpy as np
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

from tests.guard.cases import INF, NAN, Net, case, data, lin, loop


def gain():
    return nn.Parameter(torch.ones(4))


def with_zero_row(row=3):
    batches = data()
    batches[2]["x"][row] = 0
    return batches


@case("forward", {"div"}, bad_step=2, says="every label is -100")
def a_summed_loss_over_its_count_of_labels():
    def fwd(m, b):
        return F.cross_entropy(m.enc(b["x"]), b["t"], reduction="sum") / (b["t"] != -100).sum()  # <- origin

    return loop(Net(fwd, enc=lin()), [b | {"t": torch.full((6,), -100 * (i == 2))} for i, b in enumerate(data())])


@case("forward", {"linalg_slogdet"}, bad_step=2, rows=[3], says=r"matrix at \[3\] is singular")
def the_log_determinant_of_a_flat_map():
    def fwd(m, b):
        return torch.diag_embed(m.enc(b["x"])).slogdet()[1].sum()  # <- origin

    return loop(Net(fwd, enc=lin()), with_zero_row())


@case("backward", {"sqrt"}, bad_step=2, module="edge")
def checkpoint_non_reentrant():
    def edge(m, h):
        return h.square().sum(-1).sqrt()  # <- origin

    model = Net(lambda m, b: checkpoint(m.edge, m.enc(b["x"]), use_reentrant=False).mean(), enc=lin(), edge=Net(edge))
    return loop(model, with_zero_row())


@case("forward", {"log"}, bad_step=2, module="inner")
def forward_fault_inside_a_checkpoint():
    def inner(m, h):
        return h.abs().log()  # <- origin

    def fwd(m, b):
        return checkpoint(m.inner, m.enc(b["x"]), use_reentrant=True).square().mean()

    return loop(Net(fwd, enc=lin(), inner=Net(inner)), with_zero_row())


@case("forward", {"softmax"}, bad_step=2)
def a_mask_inside_a_reentrant_checkpoint():
    def attend(h, pad):
        scores = h.masked_fill(pad, -INF)
        scores[:, 0] = -INF
        return scores.softmax(-1)  # <- origin

    def fwd(m, b):
        return checkpoint(attend, m.enc(b["y"]), b["x"] == 0, use_reentrant=True).square().mean()

    return loop(Net(fwd, enc=lin()), with_zero_row())


@case("backward", {"sqrt"}, bad_step=2)
def backward_of_an_in_place_write_to_a_view():
    def fwd(m, b):
        h = m.enc(b["x"]).square()
        h[:, :2].sqrt_()  # <- origin
        return h.mean()

    return loop(Net(fwd, enc=lin()), with_zero_row())


@case("backward", {"div"}, bad_step=2, module="enc")
def gradient_hook_divides_by_zero():
    def normalise(gradient):
        return gradient / gradient.norm(dim=1, keepdim=True)  # <- origin

    def fwd(m, b):
        h = m.enc(b["y"])
        h.register_hook(normalise)
        return (h * b["x"]).sum()

    return loop(Net(fwd, enc=lin()), with_zero_row())


@case("backward", {"sqrt"}, bad_step=2)
def gradient_penalty():
    def fwd(m, b):
        y = b["y"].clone().requires_grad_()
        (slope,) = torch.autograd.grad((m.enc(y) * b["x"]).sum(), y, create_graph=True)
        norm = slope.square().sum(1).sqrt()  # <- origin
        return (norm - 1).square().mean()

    return loop(Net(fwd, enc=lin()), with_zero_row())


@case("backward", {"sqrt"}, bad_step=2)
def beside_a_tensor_of_zeros_that_has_no_memory():
    def fwd(m, b):
        h = m.enc(b["x"])
        return h.sgn().sum() + h.square().sum(1).sqrt().sum()  # <- origin

    return loop(Net(fwd, enc=lin()), with_zero_row())


@case("forward", {"div"}, bad_step=2)
def through_a_python_number():
    def fwd(m, b):
        ratio = b["x"][3].sum() / b["x"][3].abs().sum()  # <- origin
        return (m.enc(b["y"]) * ratio.item()).square().mean()

    return loop(Net(fwd, enc=lin()), with_zero_row())


@case("forward", {"numpylog"}, bad_step=2)
def custom_function_in_numpy():
    class NumpyLog(torch.autograd.Function):
        @staticmethod
        def forward(ctx, h):
            with np.errstate(all="ignore"):
                return torch.from_numpy(np.log(np.abs(h.detach().numpy())))  # <- origin

        @staticmethod
        def backward(ctx, gradient):
            return gradient

    return loop(Net(lambda m, b: NumpyLog.apply(m.enc(b["x"])).square().mean(), enc=lin()), with_zero_row())


@case("forward", {"mean"}, bad_step=2)
def mean_of_nothing_selected():
    def fwd(m, b):
        h = m.enc(b["x"])
        positives = h[b["y"] > 0].mean()  # <- origin
        return h.square().mean() + positives

    batches = data()
    batches[2]["y"] = -batches[2]["y"].abs()
    return loop(Net(fwd, enc=lin()), batches)


@case("forward", {"div"}, bad_step=2)
def harmless_nan_beside_a_fatal_one_in_one_tensor():
    def fwd(m, b):
        unused = (b["y"][:1] * 0 - 1).log()
        unit = b["x"] / b["x"].norm(dim=1, keepdim=True)  # <- origin
        rows = F.layer_norm(torch.cat([unused, unit]), [4]) @ torch.eye(4)
        return m.enc(rows[1:]).square().mean()

    return loop(Net(fwd, enc=lin()), with_zero_row())


@case("forward", {"mm"}, bad_step=2)
def born_in_an_operator_that_also_carries_a_harmless_nan():
    def fwd(m, b):
        rows = torch.cat([torch.zeros(1, 4) / 0, b["x"]])
        mixed = rows @ torch.full((4, 4), 1e3)  # <- origin
        return m.enc(mixed[1:] / 1e3).abs().mean()

    batches = data()
    batches[2]["x"][4] = 1e37
    return loop(Net(fwd, enc=lin()), batches)


@case("forward", {"log"}, bad_step=2)
def where_picks_the_later_of_two_bad_values():
    def fwd(m, b):
        early = (b["x"].abs() - 1e9).sqrt()
        late = b["x"].abs().log()  # <- origin
        return m.enc(torch.where(b["x"] < 1e9, late, early)).square().mean()

    return loop(Net(fwd, enc=lin()), with_zero_row())


@case("forward", {"reciprocal"}, bad_step=2)
def a_harmless_value_is_overwritten_in_its_storage():
    def fwd(m, b):
        table = torch.zeros(12, 4).log()
        table[:6] = b["x"].reciprocal()  # <- origin
        return m.enc(table[:6].clamp(min=-9)).abs().mean()

    return loop(Net(fwd, enc=lin()), with_zero_row())


@case("forward", {"exp"}, bad_step=2)
def an_overflow_beside_a_mask_in_a_buffer():
    def fwd(m, b):
        h = (b["x"] * m.gain).exp()  # <- origin
        return ((h @ b["y"].T + m.mask).softmax(-1) @ b["y"]).square().mean()

    model = Net(fwd, gain=gain())
    model.register_buffer("mask", torch.full((6, 6), -INF).triu(1))
    batches = data()
    batches[2]["x"][2, 0] = 200
    return loop(model, batches)


@case("forward", {"softmax"}, bad_step=2)
def a_mask_that_comes_with_the_batch():
    def fwd(m, b):
        return (m.enc(b["x"]) + b["mask"]).softmax(-1)[:, 0].mean()  # <- origin

    batches = [b | {"mask": torch.tensor([0, 0, 0, -INF]).repeat(6, 1)} for b in data()]
    batches[2]["mask"][1] = -INF
    return loop(Net(fwd, enc=lin()), batches)


@case("forward", {"nll_loss_forward"}, bad_step=2)
def the_target_is_a_masked_class():
    def fwd(m, b):
        logits = m.enc(b["x"]).masked_fill(torch.arange(4) == 3, -INF)
        return F.cross_entropy(logits, b["t"])  # <- origin

    batches = [b | {"t": torch.randint(3, (6,))} for b in data()]
    batches[2]["t"][4] = 3
    return loop(Net(fwd, enc=lin()), batches)


@case("forward", {"mul"}, bad_step=0)
def a_mask_made_by_multiplying():
    def fwd(m, b):
        mask = (1 - torch.ones(6, 4).tril()) * -INF  # <- origin
        return (m.enc(b["x"]) + mask).softmax(-1)[:, 0].mean()

    return loop(Net(fwd, enc=lin()), data())


@case("forward", {"ctc_loss"}, bad_step=2)
def ctc_target_longer_than_its_input():
    def fwd(m, b):
        scores = m.enc(b["x"]).log_softmax(-1)[:, None]
        return F.ctc_loss(scores, torch.tensor([[1, 2, 3]]), [b["frames"]], [3])  # <- origin

    return loop(Net(fwd, enc=lin()), [b | {"frames": n} for b, n in zip(data(), (6, 6, 2, 6), strict=True)])


@case("forward", {"to_copy"}, bad_step=2)
def a_cast_to_half_overflows():
    def fwd(m, b):
        narrow = m.enc(b["x"]).half()  # <- origin
        return narrow.float().square().mean()

    batches = data()
    batches[2]["x"][0] = 1e7
    return loop(Net(fwd, enc=lin()), batches)


@case("forward", {"to_copy"}, bad_step=2)
def a_float8_buffer_overflows():
    def fwd(m, b):
        m.cache = b["x"].to(torch.float8_e5m2)  # <- origin
        return m.enc(b["y"]).square().mean()

    model = Net(fwd, enc=lin())
    model.register_buffer("cache", torch.zeros(6, 4, dtype=torch.float8_e5m2))
    batches = data()
    batches[2]["x"][0, 0] = 1e6
    return loop(model, batches)


@case("forward", {"div"}, bad_step=2)
def eps_lost_in_a_half_normalise():
    def fwd(m, b):
        unit = F.normalize(b["x"].half(), dim=1)  # <- origin
        return m.enc(unit.float()).square().mean()

    return loop(Net(fwd, enc=lin()), with_zero_row())


@case("backward", {"sqrt"}, bad_step=2)
def bfloat16_with_dropout():
    def fwd(m, b):
        h = F.dropout(m.enc(b["x"].bfloat16()) + 0, 0.01)
        return h.square().sum(1).sqrt().mean()  # <- origin

    return loop(Net(fwd, enc=lin().bfloat16()), with_zero_row())


@case("forward", {"log"}, bad_step=2)
def numpy_and_python_random_state():
    import random

    def fwd(m, b):
        gap = torch.tensor(abs(np.random.rand() + random.random() - unlucky))
        return m.enc(b["x"]).square().mean() * gap.log()  # <- origin

    unlucky = np.random.RandomState(1).rand(3)[2] + [r.random() for r in [random.Random(1)] * 3][2]
    np.random.seed(1)
    random.seed(1)
    return loop(Net(fwd, enc=lin()), data())


@case("forward", {"reciprocal"}, bad_step=2)
def a_plain_attribute_counts_down_in_place():
    def fwd(m, b):
        m.left -= 1
        return m.enc(b["x"]).square().mean() * m.left.reciprocal()  # <- origin

    return loop(Net(fwd, enc=lin(), left=torch.tensor(3.0)), data())


@case("optimizer", {"addcmul"}, bad_step=2, module=None)
def adam_state_overflows_and_the_weight_freezes():
    model = Net(lambda m, b: (m.gain * b["x"]).sum(), gain=gain())
    optimizer = torch.optim.Adam(model.parameters())

    def step(batch):
        optimizer.zero_grad()
        model(batch).backward()
        optimizer.step()  # <- origin

    batches = data()
    batches[2]["x"][:, :2] = torch.tensor([1e22, -1e22])  # they cancel in a sum
    return model, optimizer, step, batches


@case("optimizer", {"foreach_addcdiv"}, bad_step=0, module=None)
def foreach_adam_with_no_eps():
    model = Net(lambda m, b: m.enc(b["x"]).sum() + 0 * m.gain.sum(), enc=lin(), gain=gain())
    optimizer = torch.optim.Adam(model.parameters(), eps=0, foreach=True)

    def step(batch):
        model(batch).backward()
        optimizer.step()  # <- origin

    return model, optimizer, step, data()


@case("optimizer", {"fused_adamw"}, bad_step=0, module=None)
def fused_adamw_with_no_eps():
    model = Net(lambda m, b: m.enc(b["x"]).sum() + 0 * m.gain.sum(), enc=lin(), gain=gain())
    optimizer = torch.optim.AdamW(model.parameters(), eps=0, fused=True)

    def step(batch):
        model(batch).backward()
        optimizer.step()  # <- origin

    return model, optimizer, step, data()


@case("input", bad_step=2, leaf="x", rows=[4])
def of_two_rows_with_nan_one_is_masked_out():
    def fwd(m, b):
        return m.enc(b["x"][b["keep"]]).square().mean()

    batches = [b | {"keep": torch.arange(6) != 1} for b in data()]
    for batch in batches:
        batch["x"][1] = NAN
    batches[2]["x"][4, 0] = INF
    return loop(Net(fwd, enc=lin()), batches)


@case("input", bad_step=2, leaf="views.1", rows=[2])
def nan_in_a_numpy_array():
    batches = [{"views": [np.ones((6, 4), "f"), np.ones((6, 4), "f")]} for _ in range(4)]
    batches[2]["views"][1][2, 2] = NAN
    return loop(Net(lambda m, b: m.enc(sum(map(torch.from_numpy, b["views"]))).square().mean(), enc=lin()), batches)


@case(None)
def ok_large_finite_gradients():
    model = Net(lambda m, b: (m.wide * 3e38).mean() * 9000, wide=nn.Parameter(torch.zeros(9000)))
    return loop(model, data(), torch.optim.SGD(model.parameters(), lr=0))


@case(None)
def ok_ctc_workspace():
    def fwd(m, b):
        return F.ctc_loss(m.enc(b["x"]).log_softmax(-1)[:, None], torch.tensor([[1, 2]]), [6], [2])

    return loop(Net(fwd, enc=lin()), data())


@case(None)
def ok_masks_and_bounds_in_buffers_and_parameters():
    def fwd(m, b):
        m.built = torch.full((6, 4), -INF).triu(2)
        return (m.enc(b["x"]).clamp(max=m.high) + m.mask + m.built + m.moves).softmax(-1)[:, 0].mean()

    model = Net(fwd, enc=lin(), moves=nn.Parameter(torch.tensor([0, 0, 0, -INF])))
    model.register_buffer("mask", torch.full((6, 4), -INF).triu(1))
    model.register_buffer("high", torch.full((4,), INF))
    model.register_buffer("built", None)
    return loop(model, data())


@case(None)
def ok_a_queue_of_nan_that_fills_slowly():
    def fwd(m, b):
        loss = m.enc(b["x"]).square().mean()
        m.queue.copy_(torch.cat([m.queue[1:], loss.detach()[None]]))
        return loss / m.queue.nanmean()

    model = Net(fwd, enc=lin())
    model.register_buffer("queue", torch.full((9,), NAN))
    return loop(model, data())


@case(None)
def ok_overflow_under_a_scaler_that_the_guard_is_not_given():
    model = lin()
    optimizer, scaler = torch.optim.AdamW(model.parameters()), torch.amp.GradScaler("cpu", init_scale=2.0**22)

    def step(batch):
        optimizer.zero_grad()
        with torch.autocast("cpu", dtype=torch.float16):
            loss = model(batch["x"]).float().square().mean()
        scaler.scale(loss).backward()
        scaler.step(optimizer)
        scaler.update()
        return loss

    return model, optimizer, step, data()


@case(None)
def ok_a_sloped_mask_written_into_a_buffer():
    def fwd(m, b):
        m.bias.copy_(torch.arange(4.0) + torch.full((6, 4), -INF).triu(1))
        return (m.enc(b["x"]) + m.bias).softmax(-1)[:, 0].mean()

    model = Net(fwd, enc=lin())
    model.register_buffer("bias", torch.zeros(6, 4))
    return loop(model, data())


@case(None)
def ok_lazy_module():
    return loop(Net(lambda m, b: m.bn(m.enc(b["x"]))[0].sum(), enc=nn.LazyLinear(4), bn=nn.LazyBatchNorm1d()), data())
