"""More faults and healthy steps in the form of `cases.py`, written from public reports."""

import functools

import numpy as np
import torch
import torch.nn.functional as F
from torch import nn

from tests.guard import cases
from tests.guard.cases import GH, INF, NAN, Net, data, lin, loop

CASES = []
case = functools.partial(cases.case, among=CASES)


# ---------------------------------------------------------------- faults


@case(phase="forward", ops={"div"}, url=GH + "TiankaiHang/Min-SNR-Diffusion-Training/issues/2", bad_step=2, rows=[4])
def diffusion_zero_terminal_snr():
    """The last timestep has no signal, so the capped SNR over the SNR is 0/0. Fix: divide by snr + 1, or weight 1."""

    def fwd(m, b):
        keep = m.keep[b["t"]][:, None]
        noisy = keep.sqrt() * b["x"] + (1 - keep).sqrt() * b["y"]
        snr = keep / (1 - keep)
        weight = snr.clamp(max=5) / snr  # <- origin
        return (weight * (m.unet(noisy) - b["y"]).square()).mean()

    model = Net(fwd, unet=lin())
    model.register_buffer("keep", torch.linspace(0.99, 0, 10))
    bs = [dict(b, t=torch.randint(9, (6,))) for b in data()]
    bs[2]["t"][4] = 9
    return loop(model, bs)


@case(phase="forward", also="backward", ops={"exp"}, url=GH + "MakazhanAlpamys/Soup/pull/1084", bad_step=2, rows=[1])
def grpo_ratio_overflows_at_padding():
    """A padded token's ratio overflows; clipping keeps the loss finite, and the gradient is 0 * Inf."""

    def fwd(m, b):
        logp = m.head(m.emb(b["ids"])).log_softmax(-1).gather(-1, b["ids"][..., None])[..., 0]
        ratio = (logp - b["old"]).exp()  # <- origin
        gain = torch.minimum(ratio * b["adv"], ratio.clamp(0.8, 1.2) * b["adv"])
        return -(gain * b["live"]).sum() / b["live"].sum()

    bs = [
        {
            "ids": torch.randint(8, (6, 5)),
            "old": -2 - torch.rand(6, 5),
            "adv": torch.rand(6, 1) + 0.1,
            "live": torch.ones(6, 5),
        }
        for _ in range(4)
    ]
    bs[2]["live"][1, 3:], bs[2]["old"][1, 3:] = 0, -200
    return loop(Net(fwd, emb=nn.Embedding(8, 4), head=lin(4, 8)), bs)


@case(phase="forward", also="backward", ops={"log1p"}, url=GH + "huggingface/trl/issues/1473", bad_step=2, rows=[2])
def orpo_certain_answer_in_bf16():
    """In bfloat16 a probability of 0.999 rounds to 1, so log(1 - p) is -Inf. Fix: float32 and log1mexp."""

    def fwd(m, b):
        logp = (m.head(b["x"]) + b["prior"]).log_softmax(-1)[:, :2]
        odds = logp - torch.log1p(-logp.exp())  # <- origin
        return -F.logsigmoid(odds[:, 0] - odds[:, 1]).mean() - logp[:, 0].mean()

    bs = [{"x": torch.randn(6, 4).bfloat16(), "prior": torch.zeros(6, 4).bfloat16()} for _ in range(4)]
    bs[2]["prior"][2, 0] = 9
    return loop(Net(fwd, head=lin()).bfloat16(), bs)


@case(
    phase="backward",
    ops={"sqrt"},
    url=GH + "keras-team/keras-io/issues/910",
    bad_step=2,
    module=None,
    rows=[3],
    match="adapted",
)
def gradient_penalty_on_flat_critic():
    """The critic is flat at one sample, so the penalty takes the root of a zero slope. Fix: eps inside the root."""
    critic = nn.Sequential(lin(4, 8), nn.ReLU(), lin(8, 1))
    nn.init.uniform_(critic[0].weight, 0.2, 0.5)
    opt = torch.optim.Adam(critic.parameters(), 1e-3)

    def step(batch):
        opt.zero_grad()
        mix = torch.lerp(batch["x"], batch["y"], torch.rand(len(batch["x"]), 1)).requires_grad_()
        (slope,) = torch.autograd.grad(critic(mix).sum(), mix, create_graph=True)
        length = slope.square().sum(1).sqrt()  # <- origin
        loss = critic(batch["y"]).mean() - critic(batch["x"]).mean() + 10 * (length - 1).square().mean()
        loss.backward()
        opt.step()
        return loss

    bs = [{k: v.abs() for k, v in b.items()} for b in data()]
    bs[2]["x"][3] = bs[2]["y"][3] = -1
    return critic, opt, step, bs


@case(phase="backward", ops={"sqrt"}, url=GH + "facebookresearch/higher/issues/125", bad_step=2, module=None)
def maml_through_inner_adam():
    """A feature that a task never uses has a zero second moment, and the meta-gradient goes through its root."""
    model = lin()
    opt = torch.optim.Adam(model.parameters(), 1e-3)

    def step(task):
        opt.zero_grad()

        def error(weights, x, y):
            return F.mse_loss(torch.func.functional_call(model, weights, x), y)

        fast = dict(model.named_parameters())
        for name, g in torch.func.grad(error)(fast, task["x"], task["y"]).items():
            spread = (g * g).sqrt()  # <- origin
            fast[name] = fast[name] - 0.01 * g / (spread + 1e-8)
        loss = error(fast, task["query"], task["answer"])
        loss.backward()
        opt.step()
        return loss

    bs = [dict(b, query=torch.randn(6, 4), answer=torch.randn(6, 4)) for b in data()]
    bs[2]["x"][:, 1] = 0
    return model, opt, step, bs


@case(
    phase="backward",
    ops={"linalg_vector_norm", "norm"},
    url=GH + "torchmd/torchmd-net/issues/77",
    bad_step=2,
    module="gate",
    rows=[5],
)
def forces_through_norm_of_zero():
    """A lone atom has a zero vector feature. The norm's first derivative is guarded; its second is not."""

    def gate(m, v):
        return torch.linalg.vector_norm(m.mix(v), dim=-1)  # <- origin

    def fwd(m, b):
        place = b["x"].clone().requires_grad_()
        energy = (m.gate(place * b["near"]) * m.read(place)[:, 0]).sum()
        (force,) = torch.autograd.grad(-energy, place, create_graph=True)
        return F.mse_loss(force, b["y"])

    bs = [dict(b, near=torch.ones(6, 1)) for b in data()]
    bs[2]["near"][5] = 0
    return loop(Net(fwd, gate=Net(gate, mix=lin()), read=lin(4, 1)), bs)


@case(
    phase="forward",
    ops={"pow"},
    url=GH + "prateekbhustali/Physics-Informed-Neural-Networks/issues/1",
    bad_step=2,
    rows=[0],
)
def pinn_fractional_power_of_negative():
    """The network's field goes negative at one point, and the diffusivity is a fractional power of it."""

    def fwd(m, b):
        at = b["xt"].clone().requires_grad_()
        u = m.field(at).tanh()
        diffusivity = u**1.2  # <- origin
        (du,) = torch.autograd.grad(u.sum(), at, create_graph=True)
        (flux,) = torch.autograd.grad((diffusivity * du[:, :1]).sum(), at, create_graph=True)
        return (du[:, 1] - flux[:, 0]).square().mean()

    model = Net(fwd, field=lin(2, 1))
    nn.init.constant_(model.field.weight, 0.5)
    bs = [{"xt": torch.rand(6, 2) + 0.1} for _ in range(4)]
    bs[2]["xt"][0, 0] = -2
    return loop(model, bs)


@case(
    phase="backward",
    ops={"linalg_vector_norm", "norm"},
    url=GH + "pytorch/functorch/issues/1097",
    bad_step=2,
    rows=[2],
    match="adapted",
)
def func_hessian_of_radial_kernel():
    """vmap(jacrev(grad)) of a kernel written with a norm is NaN where a point sits on the centre. Fix: no norm."""

    def fwd(m, b):
        def kernel(point):
            r = torch.linalg.vector_norm(point * m.width)  # <- origin
            return (-r * r).exp()

        curvature = torch.func.vmap(torch.func.jacrev(torch.func.grad(kernel)))(b["x"])
        return F.mse_loss(curvature.diagonal(dim1=1, dim2=2), b["y"])

    bs = data()
    bs[2]["x"][2] = 0
    return loop(Net(fwd, width=nn.Parameter(torch.ones(4))), bs)


@case(
    phase="forward",
    ops={"weight_norm_interface", "weight_norm"},
    url=GH + "pytorch/pytorch/issues/19126",
    bad_step=0,
    module="out.parametrizations.weight.0",
)
def weight_norm_on_zero_init():
    """An output layer that starts at zero is wrapped in weight norm, which divides by its zero length."""

    def fwd(m, b):
        return F.mse_loss(m.out(m.enc(b["x"])), b["y"])  # <- origin

    out = lin()
    nn.init.zeros_(out.weight)
    return loop(Net(fwd, enc=lin(), out=nn.utils.parametrizations.weight_norm(out)), data())


@case(
    phase="forward",
    ops={"div"},
    url=GH + "ROCm/aiter/issues/4289",
    bad_step=2,
    module="quant",
    rows=[1],
    match="adapted",
)
def qat_scale_of_zero_token():
    """Per-token fake quantisation of an all-zero token has scale 0. Fix: a divisor of 1 there."""

    def quant(m, h):
        scale = h.detach().abs().amax(-1, keepdim=True) / 127
        levels = (h / scale).round().clamp(-127, 127)  # <- origin
        return h + (levels * scale - h).detach()

    bs = data()
    bs[2]["x"][1] = 0
    return loop(
        Net(lambda m, b: F.mse_loss(m.out(m.quant(m.enc(b["x"]))), b["y"]), enc=lin(), quant=Net(quant), out=lin()), bs
    )


@case(phase="forward", ops={"log"}, url=GH + "pytorch/vision/issues/2240", bad_step=2, module="coder", rows=[2])
def detection_box_without_width():
    """One annotation has no width, so its size target is log(0). Fix: remove the box from the data."""

    def coder(m, boxes):
        return torch.log((boxes[:, 2:] - boxes[:, :2]) / 16)  # <- origin

    def fwd(m, b):
        images, targets = b
        return sum(
            F.smooth_l1_loss(m.head(image.mean((1, 2))).expand(len(t["boxes"]), 2), m.coder(t["boxes"]))
            for image, t in zip(images, targets, strict=False)
        )

    def sample(i):
        corner = torch.rand(1 + i % 3, 2) * 20
        return torch.rand(3, 5 + i, 7), {"boxes": torch.cat([corner, corner + 9], 1), "image_id": 100 + i}

    bs = [tuple(map(list, zip(*map(sample, range(5)), strict=False))) for _ in range(4)]
    boxes = bs[2][1][2]["boxes"]
    boxes[1, 2] = boxes[1, 0]
    return loop(Net(fwd, head=lin(3, 2), coder=Net(coder)), bs)


@case(
    phase="forward",
    ops={"pow"},
    url=GH + "pyg-team/pytorch_geometric/issues/795",
    says=r"-1\.99(.|\n)*index_add",
    bad_step=2,
    module="conv",
)
def gcn_negative_edge_weight():
    """A negative edge weight makes a degree negative; only the Inf of lone nodes is cleaned. Fix: positive weights."""

    def conv(m, x, edges, weight):
        degree = torch.zeros(len(x)).index_add(0, edges[1], weight)
        scale = degree.pow(-0.5)  # <- origin
        scale = scale.masked_fill(scale == INF, 0)
        message = (scale[edges[0]] * weight * scale[edges[1]])[:, None] * m.mix(x)[edges[0]]
        return torch.zeros_like(x).index_add(0, edges[1], message)

    edges = torch.tensor([[1, 2, 3, 4, 5, 1, 2, 3], [2, 3, 4, 5, 1, 3, 4, 5]])  # node 0 is alone
    bs = [dict(b, edges=edges, weight=torch.rand(8) + 0.1) for b in data()]
    bs[2]["weight"][2] = -3
    return loop(
        Net(lambda m, b: F.mse_loss(m.conv(b["x"], b["edges"], b["weight"]), b["y"]), conv=Net(conv, mix=lin())), bs
    )


@case(phase="forward", ops={"std", "var"}, url=GH + "alexhe101/FAME-Net/issues/10", bad_step=0, module="balance")
def moe_balance_over_one_expert():
    """The balance loss is handed one expert's gates, not all, so it takes the spread of one number."""

    def balance(m, gates):
        load = gates.sum(0)
        return (load.std() / load.mean()).square()  # <- origin

    def fwd(m, b):
        gates, out = m.router(b["x"]).softmax(-1), 0
        for i, expert in enumerate(m.experts):
            share = gates[:, i : i + 1]
            out = out + share * expert(b["x"])
        return F.mse_loss(out, b["y"]) + m.balance(share)

    return loop(
        Net(fwd, router=lin(4, 3), experts=nn.ModuleList(lin() for _ in range(3)), balance=Net(balance)), data()
    )


@case(phase="forward", ops={"reciprocal", "div"}, url=GH + "yxlu-0102/MP-SENet/issues/33", bad_step=2, rows=[3])
def audio_gain_of_silent_clip():
    """A silent clip is brought to unit power, which divides by its zero energy."""

    def fwd(m, b):
        gain = (64 / b["wave"].square().sum(1, keepdim=True)).sqrt()  # <- origin
        size = torch.stft(b["wave"] * gain, 16, window=torch.hann_window(16), return_complex=True).abs().mT
        return F.l1_loss(m.net(size), size)

    bs = [{"wave": torch.randn(6, 64), "file": [f"clip{6 * i + j}.wav" for j in range(6)]} for i in range(4)]
    bs[2]["wave"][3] = 0
    return loop(Net(fwd, net=lin(9, 9)), bs)


@case(phase="forward", ops={"log"}, url=GH + "cpnota/autonomous-learning-library/issues/139", bad_step=2, rows=[4])
def sac_correction_on_scaled_action():
    """The tanh correction is given the action after scaling by 2. Fix: use the unscaled tanh; an eps is there."""

    def fwd(m, b):
        raw = m.actor(b["x"]) + 0.01 * torch.randn(len(b["x"]), 1)
        action = 2 * raw.tanh()
        correction = torch.log(1 - action.square() + 1e-6)  # <- origin
        return (-correction - action).mean()

    model = Net(fwd, actor=lin(4, 1))
    nn.init.constant_(model.actor.weight, 0.05)
    bs = data()
    bs[2]["x"][4] = 6
    return loop(model, bs)


@case(
    phase="forward",
    ops={"div"},
    url=GH + "rosinality/vq-vae-2-pytorch/pull/72",
    bad_step=0,
    module="book",
    match="adapted",
)
def ema_codebook_unused_code():
    """A moving count starts at 0, so an unused code is 0/0, written through .data. Fix: start the counts at 1."""

    def book(m, z):
        use = F.one_hot(torch.cdist(z.detach(), m.codes).argmin(1), 8).float()
        chosen = use @ m.codes.detach()
        m.count.lerp_(use.sum(0), 0.01)
        m.total.lerp_(use.T @ z.detach(), 0.01)
        m.codes.data = m.total / m.count[:, None]  # <- origin
        return F.mse_loss(z, chosen)

    quantiser = Net(book, codes=nn.Parameter(torch.randn(8, 4), requires_grad=False))
    quantiser.register_buffer("count", torch.zeros(8))
    quantiser.register_buffer("total", torch.zeros(8, 4))
    return loop(Net(lambda m, b: m.book(m.enc(b["x"])), enc=lin(), book=quantiser), data())


@case(
    phase="forward",
    ops={"mse_loss"},
    bad_step=11,
    url=GH + "rslim087a/PyTorch-for-Deep-Learning-and-Computer-Vision-Course-All-Codes-/issues/1",
)
def divergence_from_high_rate():
    """Each update overshoots, so the loss grows for many steps and then overflows. Fix: a lower learning rate."""

    def fwd(m, b):
        return F.mse_loss(m.line(b["x"]), b["y"])  # <- origin

    xs = [torch.randn(16, 1) * 50 for _ in range(40)]
    return loop(Net(fwd, line=lin(1, 1, bias=True)), [{"x": x, "y": x + torch.randn(16, 1)} for x in xs])


@case(
    phase="optimizer",
    ops={"add", "foreach_add"},
    url=GH + "tensorflow/tensor2tensor/issues/614",
    says="the learning rate was NaN",
    bad_step=3,
    module=None,
    match="adapted",
)
def scheduler_gives_nan_rate():
    """A decay formula leaves its domain, so the learning rate is NaN. The gradients are healthy."""
    model = Net(lambda m, b: F.mse_loss(m.enc(b["x"]), b["y"]), enc=lin())
    opt = torch.optim.SGD(model.parameters(), lr=0.01)
    schedule = torch.optim.lr_scheduler.LambdaLR(opt, lambda i: float(np.sqrt(1 - i / 2.5)))

    def step(batch):
        opt.zero_grad()
        loss = model(batch)
        loss.backward()
        opt.step()  # <- origin
        schedule.step()
        return loss

    return model, opt, step, data(5)


@case(phase="optimizer", ops={"div"}, url=GH + "microsoft/dion/pull/24", bad_step=0, module=None)
def normalising_optimizer_zero_gradient():
    """Behind a zero output layer the gradient is zero, and the optimizer rescales by a ratio of norms."""

    class RowScaled(torch.optim.Optimizer):
        @torch.no_grad()
        def step(self):
            for p in self.param_groups[0]["params"]:
                even = p.grad / (p.grad.norm(dim=1, keepdim=True) + 1e-8)
                p -= 0.01 * even * (p.grad.norm() / even.norm())  # <- origin

    model = Net(lambda m, b: F.mse_loss(m.out(m.enc(b["x"])), b["y"]), enc=lin(), out=lin())
    nn.init.zeros_(model.out.weight)
    return loop(model, data(), RowScaled(model.parameters(), {}))


@case(phase="backward", also="forward", ops={"mul", "sub"}, url=GH + "huggingface/trl/pull/5594", bad_step=2, rows=[4])
def distillation_padding_behind_nan_to_num():
    """The teacher pads with -Inf; nan_to_num cleans the loss but not the gradient. Fix: replace the padding first."""

    def fwd(m, b):
        own = m.head(b["x"]).log_softmax(-1)
        gap = own.exp() * (own - b["teacher"])  # <- origin
        return (gap.nan_to_num(posinf=0).sum(-1) * b["live"]).mean()

    bs = [{"x": b["x"], "teacher": b["y"].log_softmax(-1), "live": torch.ones(6)} for b in data()]
    bs[2]["teacher"][4], bs[2]["live"][4] = -INF, 0
    return loop(Net(fwd, head=lin()), bs)


# ---------------------------------------------------------------- healthy: no alarm allowed


@case(phase=None, url=GH + "auniquesun/PPT/issues/2")
def ok_iou_of_absent_class():
    """The step returns per-class IoU beside the loss; a class that is not in the batch has NaN."""

    def fwd(m, b):
        scores = m.head(b["x"])[:, :3]
        said, true = F.one_hot(scores.argmax(1), 4), F.one_hot(b["label"], 4)
        return {"loss": F.cross_entropy(scores, b["label"]), "iou": (said & true).sum(0) / (said | true).sum(0)}

    return loop(Net(fwd, head=lin()), [{"x": b["x"], "label": torch.arange(6) % 3} for b in data()])


@case(phase=None, url=GH + "huggingface/trl/issues/4501")
def ok_reward_that_abstains():
    """A reward function abstains with NaN, nansum handles it, and that function's logged mean is NaN for one step."""

    def fwd(m, b):
        reward = b["rewards"].nansum(1)
        loss = -((reward - reward.mean()) * m.head(b["x"]).log_softmax(-1)[:, 0]).mean()
        return {"loss": loss, "reward/code": b["rewards"][:, 1].nanmean().item()}

    bs = [{"x": b["x"], "rewards": torch.rand(6, 2)} for b in data()]
    bs[1]["rewards"][:3, 1] = bs[2]["rewards"][:, 1] = NAN
    return loop(Net(fwd, head=lin()), bs)


@case(phase=None, url=GH + "pengzhiliang/MAE-pytorch/issues/49")
def ok_logged_norm_in_scaler_overflow():
    """While a GradScaler looks for its scale, the gradient norm that the step returns is Inf."""
    model, scaler = lin(), torch.amp.GradScaler("cpu", init_scale=2.0**19)
    opt = torch.optim.SGD(model.parameters(), lr=0.01)

    def step(batch):
        opt.zero_grad()
        with torch.autocast("cpu", torch.float16):
            loss = F.mse_loss(model(batch["x"]).float(), batch["y"])
        scaler.scale(loss).backward()
        scaler.unscale_(opt)
        norm = nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        scaler.step(opt)
        scaler.update()
        return {"loss": loss.item(), "grad_norm": norm}

    return model, opt, step, data(5)


@case(phase=None, url=GH + "pytorch/pytorch/pull/43789", match="adapted")
def ok_observers_not_yet_used():
    """Quantisation observers hold +Inf and -Inf until first used; one branch starts late and one never."""
    from torch.ao.quantization import FakeQuantize, default_per_channel_weight_fake_quant

    def fwd(m, b):
        out = F.linear(m.early(b["x"]), m.rows(m.enc.weight))
        return F.mse_loss(m.late(out) if "late" in b else out, b["y"])

    bs = data()
    bs[2]["late"] = True
    return loop(
        Net(
            fwd,
            enc=lin(),
            early=FakeQuantize(),
            late=FakeQuantize(),
            never=FakeQuantize(),
            rows=default_per_channel_weight_fake_quant(),
        ),
        bs,
    )


@case(phase=None, url=GH + "nju-ee/MODE-2022/issues/3")
def ok_occluded_pixels_are_nan():
    """Hidden pixels of the ground truth are NaN, and are left out before the loss."""

    def fwd(m, b):
        seen = b["y"].isfinite()
        return F.smooth_l1_loss(m.enc(b["x"])[seen], b["y"][seen])

    return loop(Net(fwd, enc=lin()), [dict(b, y=b["y"].masked_fill(b["y"] < 0, NAN)) for b in data()])


@case(phase=None, url=GH + "NVIDIA-NeMo/Automodel/pull/2658", match="adapted")
def ok_two_masks_sum_to_minus_inf():
    """Two finfo.min masks overflow to -Inf in bfloat16, and an always-open sink column keeps softmax defined."""

    def fwd(m, b):
        h, low = m.enc(b["x"]), torch.finfo(torch.bfloat16).min
        mask = torch.full((6, 6), low, dtype=h.dtype).triu(1) + (torch.arange(6) < 2).to(h.dtype) * low
        look = torch.cat([h @ h.T + mask, m.sink.expand(6, 1)], 1).softmax(-1)[:, :6]
        return F.mse_loss(look @ h, b["y"])

    model = Net(fwd, enc=lin(), sink=nn.Parameter(torch.zeros(1))).bfloat16()
    return loop(model, [{k: v.bfloat16() for k, v in b.items()} for b in data()])


@case(phase=None, url=GH + "mlx-graphs/mlx-graphs/pull/18", match="adapted")
def ok_lone_node_in_cached_norm():
    """A lone node's degree to the power -0.5 is Inf, and is set to 0 in place before it is cached on the module."""

    def fwd(m, b):
        links = torch.ones(6, 6).index_fill(0, torch.tensor([0]), 0)
        m.scale = links.sum(1).pow(-0.5)
        m.scale[m.scale.isinf()] = 0
        return F.mse_loss(m.scale[:, None] * links * m.scale @ m.enc(b["x"]), b["y"])

    return loop(Net(fwd, enc=lin()), data())
