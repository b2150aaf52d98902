"""Training steps that go NaN or Inf, and healthy ones that must raise no alarm.

Each is written from the cause given in a public bug report (`url`); the origins are model-labelled.
A case takes no arguments, reseeds torch and returns (model, optimizer, step, batches).

Fields of each entry in CASES:
  phase     input | forward | backward | optimizer, or None for a healthy case
  also      a second acceptable phase, where a value born in forward does its harm in backward
  ops       acceptable operator names: lower case, no leading or trailing underscore, no "Backward0"
  bad_step  first step after which the loss, a gradient, a parameter or a buffer is non-finite
  born_step step in which the origin ran (earlier than bad_step only for state carried between steps)
  line      line of the origin marker (None for bad input, which has `leaf` and `rows` instead)
  module    qualified name of the innermost module running the origin ("" is the root, None is outside it)
  match     "same": the report has this cause; "adapted": the same mechanism in another setting
  raises    what the unguarded step raises; `nonfinite=False` says that no NaN or Inf lies behind it
  says      a regular expression for what the report must say

The origin is the first operator whose non-finite result reaches the damage. A deliberate -inf mask is not
an origin; the operator that turns it into NaN is.
"""

import contextlib
import functools
import inspect

import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

INF, NAN = float("inf"), float("nan")
GH = "https://github.com/"
PT = GH + "pytorch/pytorch/issues/"
CASES = []


def case(
    phase,
    ops=(),
    url=None,
    bad_step=None,
    born_step=None,
    leaf=None,
    rows=None,
    module="",
    match="same",
    also=None,
    raises=None,
    nonfinite=True,
    says=None,
    among=CASES,
):
    def decorate(fn):
        @functools.wraps(fn)
        def build():
            torch.manual_seed(0)
            return fn()

        src, first = inspect.getsourcelines(fn)
        marks = [first + i for i, text in enumerate(src) if text.rstrip().endswith("# <- origin")]
        assert len(marks) == (0 if phase in (None, "input") else 1), fn.__name__
        build.__dict__.update(
            name=fn.__name__,
            phase=phase,
            ops=set(ops),
            url=url,
            bad_step=bad_step,
            leaf=leaf,
            rows=rows,
            born_step=bad_step if born_step is None else born_step,
            line=marks[0] if marks else None,
            module=module if marks else None,
            match=match,
            also=also,
            cause=inspect.getdoc(fn),
            raises=raises,
            nonfinite=nonfinite,
            says=says,
        )
        among.append(build)
        return build

    return decorate


class Net(nn.Module):
    """A module made of a forward function plus named children."""

    def __init__(self, fn, **parts):
        super().__init__()
        self.fn = fn
        for name, part in parts.items():
            setattr(self, name, part)

    def forward(self, *args):
        return self.fn(self, *args)


def loop(model, batches, opt=None):
    opt = opt or torch.optim.SGD(model.parameters(), lr=0.01)

    def step(batch):
        opt.zero_grad()
        out = model(batch)
        (out["loss"] if isinstance(out, dict) else out).backward()
        opt.step()
        return out

    return model, opt, step, batches


def data(n=4, rows=6, cols=4):
    return [{"x": torch.randn(rows, cols), "y": torch.randn(rows, cols)} for _ in range(n)]


def lin(i=4, o=4, bias=False):
    return nn.Linear(i, o, bias=bias)


@contextlib.contextmanager
def dirty_memory():
    """Make torch.empty hand back NaN, as a recycled allocation sometimes does."""
    before = torch.are_deterministic_algorithms_enabled()
    torch.use_deterministic_algorithms(True)
    try:
        yield
    finally:
        torch.use_deterministic_algorithms(before)


# ---------------------------------------------------------------- backward


@case(phase="backward", ops={"sqrt"}, url=GH + "akanazawa/cmr/issues/11", bad_step=2, module="dist")
def sqrt_of_zero_distance():
    """Two identical points have distance 0, where the slope of sqrt is infinite."""

    def dist(m, a, b):
        sq = (a - b).square().sum(-1)
        return sq.sqrt()  # <- origin

    bs = data()
    bs[2]["y"][3] = bs[2]["x"][3]
    return loop(Net(lambda m, b: m.dist(m.enc(b["x"]), m.enc(b["y"])).mean(), enc=lin(), dist=Net(dist)), bs)


@case(phase="backward", ops={"sqrt"}, url=PT + "4320", bad_step=2, match="adapted")
def std_pooling_of_constant():
    """Spread of a constant signal is 0; Tensor.std was patched for this but var().sqrt() was not."""

    def fwd(m, b):
        var = m.enc(b["x"]).var(0)
        spread = var.sqrt()  # <- origin
        return (spread - 1).square().mean()

    bs = data()
    bs[2]["x"][:] = 0
    return loop(Net(fwd, enc=lin()), bs)


@case(phase="backward", ops={"acos", "arccos"}, url=PT + "61810", bad_step=2)
def acos_at_one():
    """A cosine of exactly 1 is legal for acos, but the derivative there is infinite."""

    def fwd(m, b):
        cos = F.normalize(b["x"] * m.gain, dim=-1)[:, 0]
        angle = torch.acos(cos)  # <- origin
        return angle.mean()

    bs = data()
    bs[2]["x"][4] = torch.tensor([2.0, 0, 0, 0])
    return loop(Net(fwd, gain=nn.Parameter(torch.ones(4))), bs)


@case(phase="backward", ops={"pow"}, url=GH + "kornia/kornia/issues/918", bad_step=3, module="focal")
def focal_loss_fractional_power():
    """A saturated sigmoid makes the focal base 0, and a power below 1 has infinite slope there."""

    def focal(m, z):
        miss = 1 - z.sigmoid()
        weight = miss.pow(0.5)  # <- origin
        return (weight * F.softplus(-z)).mean()

    bs = data()
    bs[3]["x"][2, 1] = 60.0
    return loop(Net(lambda m, b: m.focal(b["x"] * m.gain), gain=nn.Parameter(torch.ones(4)), focal=Net(focal)), bs)


@case(phase="backward", ops={"sqrt"}, url=PT + "187297", bad_step=2, also="forward")
def where_unselected_nan():
    """where() hides a NaN branch in forward, but backward still divides zero by that NaN."""

    def fwd(m, b):
        h = b["x"] * m.gain
        root = h.sqrt()  # <- origin
        return F.mse_loss(torch.where(h > 0, root, h), b["y"])

    bs = data()
    for b in bs:
        b["x"].abs_().add_(0.1)
    bs[2]["x"][5, 0] = -1.0
    return loop(Net(fwd, gain=nn.Parameter(torch.ones(4))), bs)


@case(phase="backward", ops={"exp", "gate"}, url=GH + "AlexeyAB/darknet/issues/3994", bad_step=2, match="adapted")
def custom_function_backward():
    """A hand-derived activation gradient divides one overflowed exponential by another."""

    class Gate(torch.autograd.Function):
        @staticmethod
        def forward(ctx, h):
            ctx.save_for_backward(h)
            return F.softplus(h)

        @staticmethod
        def backward(ctx, grad):
            e = ctx.saved_tensors[0].exp()  # the line to fix; a good report shows this one too
            return grad * e / (1 + e)

    def fwd(m, b):
        h = b["x"] * m.gain
        out = Gate.apply(h)  # <- origin
        return F.l1_loss(out, b["y"])

    bs = data()
    bs[2]["x"][0, 0] = 150.0
    return loop(Net(fwd, gain=nn.Parameter(torch.ones(4))), bs)


@case(
    phase="backward",
    ops={"sqrt"},
    url=GH + "photosynthesis-team/piq/issues/308",
    bad_step=2,
    module="edge",
    match="adapted",
)
def checkpoint_reentrant():
    """Edge strength of a flat row is sqrt(0); here the node exists only during reentrant recomputation."""

    def edge(m, h):
        energy = h.diff(dim=-1).square().sum(-1)
        return energy.sqrt()  # <- origin

    bs = data()
    bs[2]["x"][2] = 0
    return loop(
        Net(lambda m, b: checkpoint(m.edge, m.enc(b["x"]), use_reentrant=True).mean(), enc=lin(), edge=Net(edge)), bs
    )


@case(phase="backward", ops={"sqrt"}, url=PT + "46849", bad_step=2, match="adapted")
def inf_grad_then_clip():
    """Backward yields one Inf and no NaN; clipping then scales by zero and makes the NaN."""

    def fwd(m, b):
        level = m.level + b["x"]
        return level.sqrt().mean()  # <- origin

    model = Net(fwd, level=nn.Parameter(torch.ones(4)))
    opt = torch.optim.SGD(model.parameters(), lr=0.01)

    def step(batch):
        opt.zero_grad()
        loss = model(batch)
        loss.backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        opt.step()
        return loss

    bs = [{"x": torch.rand(6, 4)} for _ in range(4)]
    for b in bs[:2]:
        b["x"][:, 0] = 1e30  # column 0 gets no usable gradient, so its level stays exactly 1
    bs[2]["x"][0, 0] = -1.0
    return model, opt, step, bs


@case(phase="backward", ops={"pow"}, url=GH + "speechbrain/speechbrain/pull/184", bad_step=2, match="adapted")
def complex_spectrum_compression():
    """Compressing the magnitude of a silent frame's complex spectrum differentiates a root at zero."""

    def fwd(m, b):
        spec = torch.fft.rfft(b["x"]) * m.filt
        power = (spec * spec.conj()).real
        squashed = power.pow(0.25)  # <- origin
        return squashed.mean()

    bs = data()
    bs[2]["x"][3] = 0
    return loop(Net(fwd, filt=nn.Parameter(torch.randn(3, dtype=torch.cfloat))), bs)


@case(phase="backward", ops={"acosh", "arccosh"}, url=GH + "geoopt/geoopt/issues/227", bad_step=2, match="adapted")
def sparse_embedding_self_pair():
    """Hyperbolic distance of an item to itself has infinite slope, and the NaN lands in a sparse gradient."""

    def fwd(m, b):
        arg = 1 + (m.emb(b["u"]) - m.emb(b["v"])).square().sum(-1)
        return torch.acosh(arg).mean()  # <- origin

    model = Net(fwd, emb=nn.Embedding(12, 4, sparse=True))
    bs = [{"u": torch.arange(4) + i, "v": torch.arange(4) + i + 4} for i in range(4)]
    bs[2]["v"][1] = bs[2]["u"][1]
    return loop(model, bs, torch.optim.SparseAdam(model.parameters(), lr=0.01))


@case(phase="backward", ops={"eigh", "linalg_eigh"}, url=PT + "23133", bad_step=2)
def eigh_repeated_eigenvalues():
    """Eigenvector gradients divide by gaps between eigenvalues, and two of them coincide."""

    def fwd(m, b):
        h = b["x"] * m.gain
        cov = h.T @ h
        vecs = torch.linalg.eigh(cov)[1]  # <- origin
        return F.mse_loss(h @ vecs, b["y"])

    bs = data()
    bs[2]["x"][:, 2:] = 0
    return loop(Net(fwd, gain=nn.Parameter(torch.ones(4))), bs)


@case(
    phase="backward",
    ops={"sqrt"},
    url=GH + "TreB1eN/InsightFace_Pytorch/issues/93",
    bad_step=2,
    module="head",
    match="adapted",
)
def real_fault_behind_causal_mask():
    """A margin head takes sqrt(1-cos^2) at cos=1, downstream of a harmless causal -inf mask."""

    def attn(m, h):
        future = torch.ones(len(h), len(h), dtype=torch.bool).triu(1)
        return (h @ h.T).masked_fill(future, -INF).softmax(-1) @ h

    def head(m, h):
        rest = 1 - F.normalize(h, dim=-1)[:, 0].square()
        return rest.sqrt().mean()  # <- origin

    bs = data()
    bs[2]["x"][0] = torch.tensor([2.0, 0, 0, 0])
    return loop(
        Net(
            lambda m, b: m.head(m.attn(b["x"] * m.gain)),
            gain=nn.Parameter(torch.ones(4)),
            attn=Net(attn),
            head=Net(head),
        ),
        bs,
    )


# ---------------------------------------------------------------- forward


@case(phase="forward", ops={"softmax"}, url=PT + "40932", bad_step=2, module="attn")
def fully_masked_attention_row():
    """The -inf padding mask is fine until one sequence is all padding and softmax has nothing left."""

    def attn(m, h, pad):
        scores = (h @ h.mT).masked_fill(pad[:, None, :], -INF)
        weights = scores.softmax(-1)  # <- origin
        return weights @ h

    bs = [
        {"x": torch.randn(3, 5, 4), "pad": torch.arange(5) >= torch.tensor(n)[:, None]}
        for n in ([5, 3, 2], [4, 5, 1], [5, 0, 3], [5, 5, 2])
    ]
    return loop(Net(lambda m, b: m.attn(m.enc(b["x"]), b["pad"]).square().mean(), enc=lin(), attn=Net(attn)), bs)


@case(phase="forward", ops={"log"}, url=GH + "graytowne/caser_pytorch/issues/2", bad_step=2)
def log_zero_times_zero():
    """A sigmoid rounds to 1, so log(1-p) is -inf; a zero label weight then turns it into NaN."""

    def fwd(m, b):
        p, label = (b["x"] * m.gain).sigmoid(), (b["y"] > 0).float()
        q = 1 - p
        log_q = q.log()  # <- origin
        return -(label * p.log() + (1 - label) * log_q).mean()

    bs = data()
    bs[2]["x"][1, 1], bs[2]["y"][1, 1] = 40.0, 1.0
    return loop(Net(fwd, gain=nn.Parameter(torch.ones(4))), bs)


@case(phase="forward", ops={"mul"}, url=GH + "huggingface/trl/issues/7221", bad_step=2)
def entropy_zero_times_inf():
    """A deliberately banned class has p=0 and log p=-inf, and the entropy term multiplies them."""

    def fwd(m, b):
        logp = m.enc(b["x"]).masked_fill(b["banned"], -INF).log_softmax(-1)
        p = logp.exp()
        terms = p * logp  # <- origin
        return -logp[:, 0].mean() + 0.01 * terms.sum(-1).mean()

    bs = [{"x": torch.randn(6, 4), "banned": torch.zeros(6, 4, dtype=torch.bool)} for _ in range(4)]
    bs[2]["banned"][2, 3] = True
    return loop(Net(fwd, enc=lin()), bs)


@case(phase="forward", ops={"cross_entropy", "nll_loss", "nll_loss_forward"}, url=PT + "70348", bad_step=2)
def all_targets_ignored():
    """Mean cross-entropy over zero counted targets is NaN, although every gradient stays finite."""

    def fwd(m, b):
        logits = m.enc(b["x"])
        return F.cross_entropy(logits, b["t"])  # <- origin

    bs = [{"x": torch.randn(6, 4), "t": torch.randint(4, (6,))} for _ in range(4)]
    bs[2]["t"][:] = -100
    return loop(Net(fwd, enc=lin()), bs)


@case(
    phase="forward",
    ops={"linear", "addmm", "mm"},
    url=GH + "huggingface/transformers/issues/5651",
    bad_step=2,
    module="down",
)
def autocast_fp16_overflow():
    """A projection exceeds 65504 under fp16 autocast, and the next layer norm turns the Inf into NaN."""

    def fwd(m, b):
        with torch.autocast("cpu", dtype=torch.float16):
            h = b["x"].abs()
            h = m.down(h)  # <- origin
        return F.mse_loss(m.norm(h.float()), b["y"])

    model = Net(fwd, down=lin(bias=True), norm=nn.LayerNorm(4))
    nn.init.uniform_(model.down.weight, 5, 15)
    bs = data()
    bs[2]["x"][4] = 5000.0
    return loop(model, bs)


@case(phase="forward", ops={"linear", "addmm", "mm"}, url=PT + "88474", bad_step=2, module="proj")
def batchnorm_poisoned_despite_scaler():
    """GradScaler skips the update after an fp16 overflow, but BatchNorm has already absorbed it."""

    def fwd(m, b):
        with torch.autocast("cpu", dtype=torch.float16):
            h = m.proj(b["x"])  # <- origin
        return F.mse_loss(m.bn(h.float()), b["y"])

    model = Net(fwd, proj=lin(), bn=nn.BatchNorm1d(4))
    nn.init.uniform_(model.proj.weight, 5, 15)
    opt, scaler = torch.optim.SGD(model.parameters(), lr=0.01), torch.amp.GradScaler("cpu", init_scale=8.0)

    def step(batch):
        opt.zero_grad()
        loss = model(batch)
        scaler.scale(loss).backward()
        scaler.step(opt)
        scaler.update()
        return loss

    bs = data()
    bs[2]["x"][0] = 5000.0
    return model, opt, step, bs


@case(
    phase="forward", ops={"batch_norm", "native_batch_norm"}, url=PT + "90342", bad_step=2, module="bn", match="adapted"
)
def batchnorm_running_var_only():
    """One huge finite value overflows running_var while loss, gradients and weights all stay finite."""

    def fwd(m, b):
        h = m.bn(b["x"])  # <- origin
        return F.mse_loss(m.enc(h), b["y"])

    bs = data()
    bs[2]["x"][0, 1] = 1e21
    return loop(Net(fwd, bn=nn.BatchNorm1d(4), enc=lin()), bs)


@case(phase="forward", ops={"log"}, url=PT + "1817", bad_step=3, match="adapted")
def random_draw_hits_zero():
    """Noise takes the log of a random draw that is sometimes exactly 0; every batch is identical."""

    def fwd(m, b):
        u = torch.randint(64, b["x"].shape) / 64  # a coarse grid, so that 0 turns up quickly
        noise = u.log()  # <- origin
        return F.mse_loss(m.enc(b["x"]) - 0.1 * noise, b["y"])

    out = loop(Net(fwd, enc=lin()), data(1) * 5)
    torch.manual_seed(13)
    return out


@case(
    phase="forward",
    ops={"div", "itruediv", "idiv"},
    url=GH + "Project-MONAI/MONAI/issues/1092",
    bad_step=2,
    match="adapted",
)
def inplace_on_view_of_batch():
    """A blank sample is standardised in place through a view, which also overwrites the evidence in the batch."""

    def fwd(m, b):
        part = b["x"][:, :3]
        spread = part.std(1, keepdim=True)
        part.div_(spread)  # <- origin
        return F.mse_loss(m.enc(b["x"]), b["y"])

    bs = data()
    bs[2]["x"][2] = 0
    return loop(Net(fwd, enc=lin()), bs)


@case(
    phase="forward",
    ops={"div", "truediv", "true_divide"},
    url=GH + "unslothai/unsloth-zoo/pull/1286",
    bad_step=2,
    match="adapted",
)
def accumulation_empty_microbatch():
    """The middle of three micro-batches has no counted tokens; the loss that gets returned is the healthy last one."""

    def fwd(m, b):
        total, count = ((m.enc(b["x"]) - b["y"]).square().mean(-1) * b["w"]).sum(), b["w"].sum()
        return total / count  # <- origin

    model = Net(fwd, enc=lin())
    opt = torch.optim.AdamW(model.parameters())

    def step(micro_batches):
        opt.zero_grad()
        for micro in micro_batches:
            loss = model(micro)
            (loss / len(micro_batches)).backward()
        opt.step()
        return loss

    bs = [[dict(b, w=torch.ones(6)) for b in data(3)] for _ in range(4)]
    bs[2][1]["w"][:] = 0
    return model, opt, step, bs


@case(phase="forward", ops={"empty"}, url=GH + "sauradip/STALE/issues/16", bad_step=2, match="adapted")
def empty_partly_filled():
    """A torch.empty scratch tensor is fully overwritten on most steps, but a short batch leaves rows untouched."""

    def fwd(m, b):
        with dirty_memory():
            slots = torch.empty(6, 4)  # <- origin
        slots[: len(b["x"])] = m.enc(b["x"])
        return slots.square().mean()

    return loop(Net(fwd, enc=lin()), data(2) + data(1, rows=4) + data(1))


@case(
    phase="forward",
    ops={"rnn_relu", "rnn_relu_cell", "addmm", "linear", "mm"},
    url=GH + "keras-team/keras/issues/2194",
    bad_step=3,
    born_step=2,
    module="cell",
    match="adapted",
)
def rnn_state_carried_over():
    """A ReLU state overflows at the end of one step, in a plain attribute, and only hurts the next step."""

    def fwd(m, b):
        loss = F.l1_loss(m.head(m.h), b["y"])  # predict from the past, then read the new frames
        h = m.h
        with torch.no_grad():
            for frame in b["frames"]:
                h = m.cell(frame, h)  # <- origin
        m.h = h
        return loss

    model = Net(fwd, cell=nn.RNNCell(4, 4, nonlinearity="relu"), head=lin(), h=torch.ones(6, 4))
    nn.init.constant_(model.cell.weight_hh, 25.0)
    return loop(model, [{"frames": torch.rand(n, 6, 4), "y": torch.randn(6, 4)} for n in (1, 1, 20, 1)])


# ---------------------------------------------------------------- optimizer


@case(phase="optimizer", ops={"addcdiv", "foreach_addcdiv"}, url=PT + "147437", bad_step=2, module=None)
def adam_eps_underflow_fp16():
    """In fp16 Adam's eps rounds to 0, so a newly used weight with a zero gradient updates by 0/0."""

    def fwd(m, b):
        out = m.enc(b["x"]) + (m.extra(b["side"]) if "side" in b else 0)
        return 10 * out.float().sum()

    model = Net(fwd, enc=lin(), extra=lin()).half()
    opt = torch.optim.Adam(model.parameters())

    def step(batch):
        opt.zero_grad()
        loss = model(batch)
        loss.backward()
        opt.step()  # <- origin
        return loss

    bs = [{"x": torch.rand(6, 4).half()} for _ in range(4)]
    bs[2]["side"] = torch.eye(6, 4).tril(-1).half()
    return model, opt, step, bs


# ---------------------------------------------------------------- decoys: a harmless NaN/Inf is born first


@case(phase="forward", ops={"exp"}, url=GH + "vanderschaarlab/synthcity/issues/331", bad_step=2, match="adapted")
def decoy_in_the_same_tensor():
    """One tensor carries a harmless log(0) in one column and a fatal exp overflow in another."""

    def fwd(m, b):
        log_prior = torch.tensor([0.5, 0.0, 0.25, 0.25]).log()
        var = (b["x"] * m.gain).exp()  # <- origin
        return (var + log_prior).logsumexp(-1).mean()

    bs = data()
    bs[2]["x"][1, 2] = 120.0
    return loop(Net(fwd, gain=nn.Parameter(torch.ones(4))), bs)


@case(phase="backward", ops={"acos", "arccos"}, url=PT + "4605", bad_step=2, match="adapted")
def decoy_healed_in_backward():
    """sqrt(relu(.)) makes an Inf gradient on every step that relu then erases; the fatal one is acos at 1."""

    def fwd(m, b):
        cos = F.normalize(b["x"] * m.gain, dim=-1)[:, 0]
        angle = cos.acos()  # <- origin
        return angle.mean() + m.enc(b["y"]).relu().sqrt().mean()

    bs = data()
    bs[2]["x"][4] = torch.tensor([2.0, 0, 0, 0])
    return loop(Net(fwd, gain=nn.Parameter(torch.ones(4)), enc=lin()), bs)


# ---------------------------------------------------------------- input


@case(phase="input", url=GH + "prs-eth/Marigold/issues/111", bad_step=2, leaf="x", rows=[3])
def nan_in_one_sample():
    """One sample arrives with a NaN feature, and BatchNorm spreads it to every row."""
    bs = data()
    bs[2]["x"][3, 1] = NAN
    return loop(Net(lambda m, b: F.mse_loss(m.bn(m.enc(b["x"])), b["y"]), enc=lin(), bn=nn.BatchNorm1d(4)), bs)


@case(
    phase="input",
    url=GH + "pytorch-tabular/pytorch_tabular/issues/173",
    bad_step=2,
    leaf="x",
    rows=[1, 4],
    match="adapted",
)
def bad_feature_beside_benign_nan_labels():
    """Unfilled missing features are the fault, while NaN labels in another leaf are masked correctly."""

    def fwd(m, b):
        known = ~b["y"].isnan()
        return F.mse_loss(m.enc(b["x"])[known], b["y"][known])

    bs = data()
    for b in bs:
        b["y"][0, 0] = NAN
    bs[2]["x"][1, 0] = bs[2]["x"][4, 2] = NAN
    return loop(Net(fwd, enc=lin()), [{"y": b["y"], "x": b["x"]} for b in bs])


# ---------------------------------------------------------------- healthy: no alarm allowed


@case(phase=None)
def ok_causal_mask():
    """Future positions are set to -inf before softmax."""

    def fwd(m, b):
        h = m.enc(b["x"])
        return F.mse_loss((h @ h.T + torch.full((6, 6), -INF).triu(1)).softmax(-1) @ h, b["y"])

    return loop(Net(fwd, enc=lin()), data())


@case(phase=None)
def ok_nan_to_num():
    """A 0/0 in a derived feature is cleaned before the model sees it."""
    bs = data()
    for b in bs:
        b["x"][0] = 0
    return loop(
        Net(
            lambda m, b: F.mse_loss(m.enc((b["x"] / b["x"].norm(dim=1, keepdim=True)).nan_to_num()), b["y"]), enc=lin()
        ),
        bs,
    )


@case(phase=None)
def ok_empty_then_fill():
    """A torch.empty tensor holding NaN garbage is overwritten in two halves before use."""

    def fwd(m, b):
        with dirty_memory():
            slots = torch.empty(6, 4)
        slots[:3] = m.enc(b["x"][:3])
        slots[3:] = m.enc(b["x"][3:])
        return F.mse_loss(slots, b["y"])

    return loop(Net(fwd, enc=lin()), data())


@case(phase=None)
def ok_logsumexp_neg_inf():
    """Impossible options carry log(0) = -inf into logsumexp."""
    return loop(
        Net(lambda m, b: (m.enc(b["x"]) + torch.tensor([0.5, 0.0, 0.5, 0.0]).log()).logsumexp(-1).mean(), enc=lin()),
        data(),
    )
