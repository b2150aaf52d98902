"""More steps in the form of `cases.py`, written from memory of public bug reports. The origins are model-labelled."""

import functools

import torch
import torch.nn.functional as F
from torch import nn

from tests.guard import cases
from tests.guard.cases import INF, Net, data, lin, loop

CASES = []
case = functools.partial(cases.case, bad_step=2, among=CASES)


def changed(key, at, value, batches=None):
    batches = batches or data()
    batches[2][key][at] = value
    return batches


def gain():
    return nn.Parameter(torch.ones(4))


@case("forward", {"div"}, rows=[5])
def contrastive_anchor_without_a_positive():
    """Supervised contrastive loss averages over an anchor's positives, and one class has a single sample."""

    def fwd(m, b):
        z = F.normalize(m.enc(b["x"]))
        positive = (b["t"][:, None] == b["t"]).float().fill_diagonal_(0)
        return -((positive * (z @ z.T).log_softmax(1)).sum(1) / positive.sum(1)).mean()  # <- origin

    batches = [b | {"t": torch.tensor([0, 0, 0, 1, 1, 1])} for b in data()]
    return loop(Net(fwd, enc=lin()), changed("t", 5, 2, batches))


@case("forward", {"xlogy"}, bad_step=0, says=r"log is undefined(?s:.*)mistake at .* teacher = ")
def kl_div_given_log_probabilities_as_its_target():
    """`kl_div` wants probabilities as its target, unless it has `log_target=True`."""

    def fwd(m, b):
        teacher = b["y"].log_softmax(1)
        return F.kl_div(m.enc(b["x"]).log_softmax(1), teacher, reduction="batchmean")  # <- origin

    return loop(Net(fwd, enc=lin()), data())


@case("forward", {"exp"}, also="backward", rows=[1])
def sigmoid_written_by_hand():
    """1 / (1 + exp(-x)) is a finite 0 for a very negative x, but its gradient is 0 * Inf."""

    def fwd(m, b):
        return (1 / (1 + torch.exp(-b["x"] * m.gain))).mean()  # <- origin

    return loop(Net(fwd, gain=gain()), changed("x", (1, 2), -120.0))


@case("forward", {"masked_fill"}, bad_step=0, raises=RuntimeError, nonfinite=False, says=r"-1e\+09; float16 holds")
def a_mask_of_minus_1e9_in_float16():
    """The Annotated Transformer's mask does not fit into float16."""

    def fwd(m, b):
        with torch.autocast("cpu", torch.float16):
            return m.enc(b["x"]).masked_fill(b["y"] > 1, -1e9).softmax(1)[:, 0].sum()  # <- origin

    return loop(Net(fwd, enc=lin()), data())


@case("forward", {"lgamma"}, rows=[4], says=r"theta.clamp_min\(eps\).lgamma\(\) with .* tried")
def negative_binomial_of_no_dispersion():
    """A dispersion underflows to 0, where lgamma has a pole."""

    def fwd(m, b):
        theta = (b["x"] * m.gain).exp()
        return (torch.lgamma(theta) - theta).mean()  # <- origin

    return loop(Net(fwd, gain=gain()), changed("x", (4, 1), -200.0))


@case("forward", {"logdet"}, rows=[3], says=r"matrix at \[3\] has a negative determinant")
def flow_with_a_negative_determinant():
    """`logdet` is NaN for a map that mirrors, and a flow needs the log of the absolute value."""

    def fwd(m, b):
        return -torch.logdet(torch.diag_embed(b["x"] * m.gain)).mean()  # <- origin

    return loop(Net(fwd, gain=gain()), changed("x", (3, 0), -1.0, [{"x": b["x"].abs() + 0.5} for b in data()]))


@case("forward", {"div"}, also="backward", rows=[2])
def axis_angle_of_no_rotation():
    """sin(angle) / angle is chosen by `where` only for large angles, but it is differentiated at 0 too."""

    def fwd(m, b):
        angle = m.enc(b["x"]).norm(dim=1)
        return torch.where(angle < 1e-6, 1 - angle**2 / 6, angle.sin() / angle).sum()  # <- origin

    return loop(Net(fwd, enc=lin()), changed("x", 2, 0.0))


@case("forward", {"softmax"}, rows=[1], module="attention")
def attention_over_nothing_but_padding():
    """An empty sequence has every key masked."""

    def fwd(m, b):
        return m.attention(b["x"], b["x"], b["x"], key_padding_mask=b["padding"])[0].mean()  # <- origin

    batches = [{"x": torch.randn(3, 5, 4), "padding": torch.zeros(3, 5, dtype=torch.bool)} for _ in range(4)]
    return loop(Net(fwd, attention=nn.MultiheadAttention(4, 2, batch_first=True)), changed("padding", 1, True, batches))


@case("forward", {"add"}, rows=[4], says="if that is a mask")
def two_lowest_masks_sum_to_minus_inf():
    """A causal and a padding mask, each of the lowest float32, overflow where they meet, which is a whole row."""

    def fwd(m, b):
        lowest = torch.finfo(torch.float32).min
        mask = b["causal"] * lowest + b["padding"] * lowest  # <- origin
        return ((m.enc(b["x"]) + mask).softmax(1) * b["y"]).sum()

    batches = [
        b | {"causal": (torch.arange(6) == 4)[:, None] * torch.ones(4), "padding": torch.zeros(6, 4)} for b in data()
    ]
    return loop(Net(fwd, enc=lin()), changed("padding", 4, 1.0, batches))


@case("backward", {"pow"}, rows=[3], says=r"in its derivative, log\(-0.5\)")
def generalised_mean_with_a_learnt_power():
    """GeM pooling without its clamp: a cube of a negative number is finite, but the slope by the power has its log."""

    def fwd(m, b):
        return b["x"].pow(m.power).mean()  # <- origin

    model = Net(fwd, power=nn.Parameter(torch.tensor(3.0)))
    batches = changed("x", (3, 1), -0.5, [{"x": b["x"].abs()} for b in data()])
    return loop(model, batches, torch.optim.SGD(model.parameters(), 0.0))


@case("backward", {"logsumexp"}, rows=[2])
def crf_state_that_no_move_reaches():
    """The logsumexp of nothing but -Inf is -Inf, which does no harm, but its gradient is NaN."""

    def fwd(m, b):
        scores = m.enc(b["x"]) + torch.where(b["y"] > 50, -INF, 0)
        reached = scores.logsumexp(1)  # <- origin
        return reached.logsumexp(0)

    return loop(Net(fwd, enc=lin()), changed("y", 2, 99.0))


@case("forward", {"to_copy"}, rows=[1], says="marks missing data")
def a_rasters_no_data_value_cast_to_float32():
    """A GeoTIFF marks missing cells with the lowest float64."""

    def fwd(m, b):
        x = b["x"].float()  # <- origin
        return F.mse_loss(m.enc(x), b["y"])

    batches = [b | {"x": b["x"].double()} for b in data()]
    return loop(Net(fwd, enc=lin()), changed("x", (1, 3), torch.finfo(torch.float64).min, batches))


@case("forward", {"nll_loss_forward"}, says="class weights, which is 0")
def class_weights_from_a_batch_that_lacks_a_class():
    """Inverse frequencies are normalised to sum to 1, and one class has no sample. Its Inf makes the others 0."""

    def fwd(m, b):
        weight = 1 / F.one_hot(b["t"], 4).sum(0).float()
        return F.cross_entropy(m.enc(b["x"]), b["t"], weight / weight.sum())  # <- origin

    return loop(Net(fwd, enc=lin()), changed("t", 3, 0, [b | {"t": torch.arange(6) % 4} for b in data()]))


@case("forward", {"pow"}, rows=[2], says=r"in the data, the input y holds 300 at \[2, 0\](?s:.*)check the data")
def ranking_gain_of_a_click_count():
    """A gain of 2 ** relevance, as in NDCG, is given a click count."""

    def fwd(m, b):
        gains = 2 ** b["y"] - 1  # <- origin
        return (gains * m.enc(b["x"]).sigmoid()).mean()

    return loop(Net(fwd, enc=lin()), changed("y", (2, 0), 300.0))


@case("forward", {"scalar_tensor"}, rows=[2], says="NaN as a Python number")
def missing_values_marked_with_nan_and_then_averaged():
    """`mean` stands where `nanmean` was meant."""

    def fwd(m, b):
        return torch.where(b["y"] < 50, m.enc(b["x"]), torch.nan).mean()  # <- origin

    return loop(Net(fwd, enc=lin()), changed("y", 2, 99.0))


@case("forward", {"mul"}, says=r"NaN as a Python number(?s:.*)look at the code that computed")
def return_computed_in_python_from_a_bad_reward():
    def fwd(m, b):
        return (m.enc(b["x"]).log_softmax(1)[:, 0] * sum(b["y"][0].tolist())).mean()  # <- origin

    return loop(Net(fwd, enc=lin()), changed("y", 0, torch.nan))


@case("forward", {"div"}, says="this div is inside a function that the line calls")
def correlation_with_a_constant_target():
    """A clamp of the divisor is no advice, since the division is torch's own."""

    def fwd(m, b):
        return -torch.corrcoef(torch.stack([m.enc(b["x"])[:, 0], b["y"][:, 0]]))[0, 1]  # <- origin

    return loop(Net(fwd, enc=lin()), changed("y", slice(None), 1.0))
