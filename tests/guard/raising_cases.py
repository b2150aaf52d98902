"""Steps that raise, in the form of `cases.py`, written from public reports.

Most reports of an exception give no cause; there (`match="adapted"`) the NaN's birth is made up.
"""

import functools

import numpy as np
import torch
import torch.nn.functional as F
from torch import nn

from tests.guard import cases
from tests.guard.cases import GH, INF, Net, data, lin, loop

CASES = []
case = functools.partial(cases.case, among=CASES)


def assign(cost):
    """Stands in for scipy's linear_sum_assignment: it refuses NaN outside torch, then goes greedily."""
    cost = np.asarray(cost, dtype=np.float64)
    if np.isnan(cost).any() or np.isneginf(cost).any():
        raise ValueError("matrix contains invalid numeric entries")
    free, picked = list(range(len(cost))), []
    for column in cost.T:
        picked.append(free.pop(int(column[free].argmin())))
    return picked


# ---------------------------------------------------------------- a NaN trips a check


@case(
    phase="forward",
    ops={"div"},
    url=GH + "lupinjia/LeggedGym-Ex/issues/12",
    bad_step=2,
    module="sense",
    rows=[3],
    match="adapted",
    raises=ValueError,
)
def normal_loc_from_still_robot():
    """A robot at rest has no heading: 0/0 in its observation reaches Normal's check of loc."""

    def sense(m, velocity):
        return velocity / velocity.norm(dim=1, keepdim=True)  # <- origin

    def fwd(m, b):
        policy = torch.distributions.Normal(m.actor(m.sense(b["x"])), m.log_std.exp())
        return -policy.log_prob(b["y"]).mean()

    bs = data()
    bs[2]["x"][3] = 0
    return loop(Net(fwd, sense=Net(sense), actor=lin(), log_std=nn.Parameter(torch.zeros(4))), bs)


@case(
    phase="forward",
    ops={"std", "var"},
    url=GH + "DLR-RM/stable-baselines3/issues/325",
    bad_step=2,
    module=None,
    raises=ValueError,
)
def ppo_minibatch_of_one_then_normal():
    """A last minibatch of one has no spread; the NaN weights then trip Normal in the next epoch of the same call."""
    actor = lin()
    opt = torch.optim.Adam(actor.parameters(), 1e-3)

    def step(rollout):
        for _ in range(2):
            for part in torch.arange(len(rollout["x"])).split(3):
                logp = torch.distributions.Normal(actor(rollout["x"][part]), 1.0).log_prob(rollout["y"][part]).sum(1)
                adv = rollout["y"][part, 0]
                adv = (adv - adv.mean()) / (adv.std() + 1e-8)  # <- origin
                opt.zero_grad()
                loss = -(adv * logp).mean()
                loss.backward()
                opt.step()
        return loss

    return actor, opt, step, data(2) + data(1, rows=7) + data(1)


@case(
    phase="forward",
    ops={"softmax"},
    url=GH + "TimZaman/dotaclient/issues/20",
    bad_step=2,
    rows=[1],
    match="adapted",
    raises=RuntimeError,
)
def multinomial_with_no_legal_action():
    """Every action of one state is masked, so its softmax is NaN and multinomial refuses it."""

    def fwd(m, b):
        chance = m.actor(b["x"]).masked_fill(~b["legal"], -INF).softmax(-1)  # <- origin
        action = torch.multinomial(chance, 1)
        return -(chance.gather(1, action).log() * b["y"][:, :1]).mean()

    bs = [dict(b, legal=torch.arange(4).expand(6, 4) > 0) for b in data()]
    bs[2]["legal"][1] = False
    return loop(Net(fwd, actor=lin()), bs)


@case(
    phase="forward",
    ops={"exp"},
    url=GH + "PaddlePaddle/PaddleDetection/issues/4638",
    bad_step=2,
    module="decode",
    rows=[5],
    match="adapted",
    raises=RuntimeError,
)
def bce_after_box_size_overflow():
    """A box size overflows, its overlap is Inf/Inf, and BCE says only that its input is not between 0 and 1."""

    def decode(m, raw):
        return raw.exp().prod(1)  # <- origin

    def fwd(m, b):
        area = m.decode(m.size(b["x"]) + b["offset"])
        return F.binary_cross_entropy(area / (area + 1), (b["y"][:, 0] > 0).float())

    bs = [dict(b, offset=torch.zeros(6, 2)) for b in data()]
    bs[2]["offset"][5, 0] = 120
    return loop(Net(fwd, size=lin(4, 2), decode=Net(decode)), bs)


@case(
    phase="forward",
    ops={"div"},
    url=GH + "ldeecke/gmm-torch/issues/31",
    bad_step=2,
    match="adapted",
    raises=torch.linalg.LinAlgError,
)
def cholesky_of_empty_component():
    """No sample belongs to one component, so its covariance is 0/0; cholesky calls that not positive-definite."""

    def fwd(m, b):
        z, member = m.enc(b["x"]), F.one_hot(b["group"], 2).float()
        cov = torch.einsum("nk,ni,nj->kij", member, z, z) / member.sum(0)[:, None, None]  # <- origin
        return torch.linalg.cholesky(cov + torch.eye(4)).diagonal(dim1=1, dim2=2).log().sum()

    bs = [dict(b, group=torch.arange(6) % 2) for b in data()]
    bs[2]["group"][:] = 0
    return loop(Net(fwd, enc=lin()), bs)


@case(
    phase="forward",
    ops={"div"},
    url=GH + "facebookresearch/fast3r/issues/20",
    bad_step=2,
    module="align",
    rows=[2],
    match="adapted",
    raises=torch.linalg.LinAlgError,
)
def svd_of_cloud_without_confidence():
    """No point of one cloud is trusted, so its weighted centre is 0/0 and the SVD of the alignment fails."""

    def align(m, points, goal, trust):
        centre = (points * trust).sum(1, keepdim=True) / trust.sum(1, keepdim=True)  # <- origin
        return torch.linalg.svd((points - centre).mT @ goal).S

    bs = [{"x": torch.randn(6, 8, 3), "y": torch.randn(6, 8, 3), "trust": torch.rand(6, 8, 1)} for _ in range(4)]
    bs[2]["trust"][2] = 0
    return loop(
        Net(lambda m, b: -m.align(m.enc(b["x"]), b["y"], b["trust"]).mean(), enc=lin(3, 3), align=Net(align)), bs
    )


@case(
    phase="forward",
    ops={"log"},
    url=GH + "huggingface/transformers/issues/47065",
    bad_step=2,
    module="matcher",
    rows=[4],
    match="adapted",
    raises=ValueError,
)
def matcher_cost_in_float16():
    """In float16 a sure score is exactly 1 and the eps is lost, so the cost is infinite and the solver refuses it."""

    @torch.no_grad()
    def matcher(m, logits):
        p = logits.half().sigmoid()
        miss = (1 - p + 1e-8).log()  # <- origin
        return [assign(cost.numpy()) for cost in miss - (p + 1e-8).log()]

    def fwd(m, b):
        logits = m.head(b["x"]) + b["prior"]
        picked = torch.tensor(m.matcher(logits))
        return F.softplus(-logits.gather(1, picked[:, None])).mean()

    bs = [{"x": torch.randn(6, 5, 4), "prior": torch.zeros(6, 5, 2)} for _ in range(4)]
    bs[2]["prior"][4, 1, 0] = 14
    return loop(Net(fwd, head=lin(4, 2), matcher=Net(matcher)), bs)


@case(
    phase="forward",
    ops={"div"},
    url=GH + "avalonstrel/GatedConvolution_pytorch/issues/27",
    bad_step=2,
    rows=[0],
    match="adapted",
    raises=AssertionError,
)
def own_assert_after_flat_image():
    """A flat image is stretched by its zero range, and the user's own check of the loss stops the run."""

    def fwd(m, b):
        low, high = b["x"].aminmax(dim=1, keepdim=True)
        image = (b["x"] - low) / (high - low)  # <- origin
        loss = F.l1_loss(m.enc(image), b["y"])
        assert loss.isfinite(), "bad loss"
        return loss

    bs = data()
    bs[2]["x"][0] = 0.5
    return loop(Net(fwd, enc=lin()), bs)


@case(
    phase="backward",
    ops={"sqrt"},
    url=GH + "lightly-ai/lightly-train/issues/255",
    bad_step=2,
    rows=[2],
    match="adapted",
    raises=RuntimeError,
)
def strict_clip_after_root_of_zero():
    """A NaN gradient meets clip_grad_norm_(error_if_nonfinite=True) before it meets the optimizer."""

    def fwd(m, b):
        return m.enc(b["x"]).square().mean(1).sqrt().mean()  # <- origin

    model = Net(fwd, enc=lin())
    opt = torch.optim.AdamW(model.parameters())

    def step(batch):
        opt.zero_grad()
        loss = model(batch)
        loss.backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0, error_if_nonfinite=True)
        opt.step()
        return loss

    bs = data()
    bs[2]["x"][2] = 0
    return model, opt, step, bs


# ---------------------------------------------------------------- no NaN: the origin is the operator that refuses


@case(
    phase="forward",
    ops={"nll_loss2d_forward", "nll_loss2d", "nll_loss", "cross_entropy"},
    nonfinite=False,
    url=GH + "milesial/Pytorch-UNet/issues/291",
    says=r"label 192 at \[3, 0, 1\].*there are 2 classes",
    bad_step=2,
    rows=[3],
    raises=IndexError,
)
def target_is_a_grey_level():
    """One mask holds grey levels, not class numbers."""

    def fwd(m, b):
        return F.cross_entropy(m.net(b["image"]), b["mask"])  # <- origin

    bs = [{"image": torch.rand(6, 1, 4, 4), "mask": torch.randint(2, (6, 4, 4))} for _ in range(4)]
    bs[2]["mask"][3] *= 192
    return loop(Net(fwd, net=nn.Conv2d(1, 2, 1)), bs)


@case(
    phase="forward",
    ops={"embedding", "index_select"},
    nonfinite=False,
    url=GH + "mickeysjm/R-BERT/issues/5",
    says="id 10 at .*has 10 rows",
    bad_step=2,
    module="emb",
    rows=[1, 4],
    raises=IndexError,
)
def added_token_without_a_row():
    """The tokenizer gained a token and the embedding did not."""

    def fwd(m, b):
        words = m.emb(b["ids"])  # <- origin
        return F.mse_loss(words.mean(1), b["y"])

    bs = [{"ids": torch.randint(10, (6, 5)), "y": b["y"]} for b in data()]
    bs[2]["ids"][1, 2] = bs[2]["ids"][4, 0] = 10
    return loop(Net(fwd, emb=nn.Embedding(10, 4)), bs)


@case(
    phase="forward",
    ops={"gt", "all", "is_all_true"},
    nonfinite=False,
    url=GH + "luigibonati/mlcolvar/pull/192",
    says="scale is 0 at .*must be above 0",
    bad_step=2,
    rows=[2],
    raises=ValueError,
)
def normal_scale_underflows():
    """exp of a very negative log-variance is exactly 0, which Normal refuses. The check is a Python one, in torch."""

    def fwd(m, b):
        mean, log_var = m.enc(b["x"]).chunk(2, 1)
        code = torch.distributions.Normal(mean, (log_var / 2 + b["shift"]).exp())  # <- origin
        return F.mse_loss(code.rsample(), b["y"])

    bs = [dict(b, shift=torch.zeros(6, 1)) for b in data()]
    bs[2]["shift"][2] = -120
    return loop(Net(fwd, enc=lin(4, 8)), bs)


@case(
    phase="forward",
    ops={"linalg_cholesky_ex", "linalg_cholesky", "linalg_check_errors"},
    nonfinite=False,
    url=GH + "MCZhi/DIPP/issues/6",
    bad_step=2,
    rows=[5],
    match="adapted",
    raises=torch.linalg.LinAlgError,
)
def cholesky_of_singular_system():
    """One sample's normal equations have an unconstrained variable, so they are finite but singular."""

    def fwd(m, b):
        jac = b["jac"] * m.gain
        root = torch.linalg.cholesky(jac.mT @ jac)  # <- origin
        return torch.cholesky_solve(b["y"][..., None], root).square().mean()

    bs = [{"jac": torch.randn(6, 12, 4), "y": b["y"]} for b in data()]
    bs[2]["jac"][5, :, 2] = 0
    return loop(Net(fwd, gain=nn.Parameter(torch.ones(4))), bs)
