"""More steps that raise, in the form of `cases.py`, of kinds that no public report gave."""

import functools
import math
import sys

import numpy as np
import torch
import torch.nn.functional as F
from torch import distributions as D
from torch import nn

from tests.guard import cases
from tests.guard.cases import INF, NAN, Net, data, lin, loop

CASES = []
case = functools.partial(cases.case, among=CASES, bad_step=2)
refusal = functools.partial(case, "forward", nonfinite=False)


def spoilt(key, at, value, **columns):
    """Batches with more `columns`, of which the third has `value` at one place."""
    batches = [b | {name: column.clone() for name, column in columns.items()} for b in data()]
    batches[2][key][at] = value
    return batches


def unit(x):
    return x / x.norm(dim=1, keepdim=True)


def after_unit(loss, **parts):
    """A step in which `unit` makes a NaN of row 3, before `loss` meets it."""
    return loop(Net(lambda m, b: loss(m, m.enc(b["x"]), b), enc=lin(), **parts), spoilt("x", 3, 0))


# ---------------------------------------------------------------- a NaN or Inf trips a check


@case("input", leaf="x", rows=[4], raises=RuntimeError)
def nan_pixel_through_batchnorm_into_bce():
    def fwd(m, b):
        return F.binary_cross_entropy(m.net(b["x"]).sigmoid(), b["y"].sigmoid())

    return loop(Net(fwd, net=nn.Sequential(lin(), nn.BatchNorm1d(4), nn.ReLU(), lin())), spoilt("x", (4, 1), NAN))


@case("input", leaf="y", rows=[1], raises=ValueError)
def nan_action_in_log_prob():
    return loop(Net(lambda m, b: -D.Normal(m.enc(b["x"]), 1).log_prob(b["y"]).mean(), enc=lin()), spoilt("y", 1, NAN))


@case("input", leaf="x", rows=[2], raises=ValueError)
def inf_observation_into_categorical():
    def fwd(m, b):
        policy = D.Categorical(logits=m.actor(b["x"]))
        return -policy.log_prob(policy.sample()).mean()

    return loop(Net(fwd, actor=lin()), spoilt("x", 2, INF))


@case("input", leaf="obs", rows=[5], raises=ValueError)
def nan_in_a_numpy_observation():
    batches = [{"obs": b["x"].numpy()} for b in spoilt("x", (5, 0), NAN)]
    return loop(
        Net(lambda m, b: D.Bernoulli(logits=m.enc(torch.as_tensor(b["obs"]))).entropy().sum(), enc=lin()), batches
    )


@case("input", leaf="x", rows=[2], raises=ValueError, says="it held -Inf at")
def the_log_of_a_silent_spectrum():
    return loop(Net(lambda m, b: D.Normal(m.enc(b["x"]), 1).log_prob(b["y"]).sum(), enc=lin()), spoilt("x", 2, -INF))


@case("forward", {"div"}, rows=[3], raises=AssertionError)
def assert_that_shares_sum_to_one():
    def loss(m, h, b):
        shares = h.abs() / h.abs().sum(1, keepdim=True)  # <- origin
        torch.testing.assert_close(shares.sum(1), torch.ones(len(h)))
        return shares.square().sum()

    return after_unit(loss)


@case("forward", {"sub", "logsumexp"}, rows=[1], raises=ValueError, says="fully masked")
def categorical_with_every_action_masked():
    def fwd(m, b):
        scores = m.actor(b["x"]).masked_fill(~b["legal"], -INF)
        policy = D.Categorical(logits=scores)  # <- origin
        return -policy.log_prob(policy.sample()).mean()

    return loop(Net(fwd, actor=lin()), spoilt("legal", 1, False, legal=torch.arange(4).expand(6, 4) > 0))


@case("forward", {"div"}, rows=[2], raises=ValueError)
def categorical_of_all_zero_probabilities():
    def fwd(m, b):
        policy = D.Categorical(m.actor(b["x"]).softmax(-1) * b["legal"])  # <- origin
        return -policy.log_prob(policy.sample()).mean()

    return loop(Net(fwd, actor=lin()), spoilt("legal", 2, 0, legal=torch.ones(6, 4)))


@case("forward", {"exp"}, rows=[0], raises=RuntimeError)
def multinomial_of_an_overflow():
    def fwd(m, b):
        weights = (m.head(b["x"]) / b["heat"]).abs().exp()  # <- origin
        return weights.gather(1, weights.multinomial(1)).mean()

    return loop(Net(fwd, head=lin()), spoilt("heat", 0, 1e-4, heat=torch.ones(6, 1)))


@case("forward", {"div"}, rows=[3], raises=SystemExit)
def exit_on_a_loss_that_is_not_finite():
    def loss(m, h, b):
        value = (h / h.norm(dim=1, keepdim=True)).sum()  # <- origin
        if not math.isfinite(value.item()):
            sys.exit(1)
        return value

    return after_unit(loss)


@case("forward", {"div"}, rows=[3], raises=FloatingPointError)
def own_check_of_a_numpy_copy():
    def check(values):
        if not np.isfinite(values).all():
            raise FloatingPointError("Loss became infinite or NaN")

    def loss(m, h, b):
        h = h / h.norm(dim=1, keepdim=True)  # <- origin
        check(h.detach().numpy())
        return h.sum()

    return after_unit(loss)


@case("forward", {"div"}, rows=[3], raises=AssertionError)
def assert_on_an_attribute():
    def loss(m, h, b):
        m.code = h / h.norm(dim=1, keepdim=True)  # <- origin
        assert not m.code.isnan().any()
        return m.code.sum()

    return after_unit(loss)


@case("forward", {"nll_loss_forward"}, rows=[2], raises=AssertionError, says="masked value")
def assert_on_the_loss_of_a_masked_class():
    def fwd(m, b):
        scores = m.enc(b["x"]).masked_fill(torch.arange(4) == 3, -INF)
        loss = F.cross_entropy(scores, b["t"])  # <- origin
        assert loss.isfinite()
        return loss

    return loop(Net(fwd, enc=lin()), spoilt("t", 2, 3, t=torch.arange(6) % 3))


@case("forward", {"div"}, rows=[3], raises=AssertionError)
def assert_that_boxes_have_their_corners_in_order():
    def loss(m, h, b):
        h = h / h.norm(dim=1, keepdim=True)  # <- origin
        boxes = torch.cat([h[:, :2], h[:, :2] + h[:, 2:].sigmoid()], 1)
        assert (boxes[:, 2:] >= boxes[:, :2]).all()
        return boxes.sum()

    return after_unit(loss)


@case("forward", {"div"}, rows=[3], raises=ValueError)
def nan_to_int_in_python():
    def loss(m, h, b):
        length = (h / h.norm(dim=1, keepdim=True)).abs().max()  # <- origin
        return h[:, : 1 + int(length.item())].sum()

    return after_unit(loss)


@case("forward", {"div"}, rows=[3], raises=IndexError)
def nan_cast_to_an_index():
    def loss(m, h, b):
        bins = (h / h.norm(dim=1, keepdim=True)).abs() * 8  # <- origin
        return m.emb(bins.long()).sum() + h.sum()

    return after_unit(loss, emb=nn.Embedding(9, 2))


@case("forward", {"div"}, rows=[3], raises=np.linalg.LinAlgError)
def numpy_svd_of_a_nan():
    def loss(m, h, b):
        h = h / h.norm(dim=1, keepdim=True)  # <- origin
        return h.sum() * np.linalg.svd(h.detach().numpy())[1][0]

    return after_unit(loss)


@case("forward", {"div"}, rows=[3], raises=torch.linalg.LinAlgError)
def eigh_of_a_nan_covariance():
    def loss(m, h, b):
        h = h / h.norm(dim=1, keepdim=True)  # <- origin
        return torch.linalg.eigh(h.T @ h)[0].sum()

    return after_unit(loss)


@case("forward", {"div"}, rows=[3], raises=ValueError)
def multivariate_normal_of_a_nan_covariance():
    def loss(m, h, b):
        h = h / h.norm(dim=1, keepdim=True)  # <- origin
        return D.MultivariateNormal(b["y"], h[:, None] * h[:, :, None] + torch.eye(4)).entropy().sum()

    return after_unit(loss)


@case("forward", {"div"}, rows=[3], raises=RuntimeError)
def bernoulli_of_a_nan():
    def loss(m, h, b):
        chance = h.abs() / h.abs().sum(1, keepdim=True)  # <- origin
        return (torch.bernoulli(chance) * h).sum()

    return after_unit(loss)


@case("forward", {"div"}, rows=[3], raises=RuntimeError)
def histogram_of_a_nan():
    def loss(m, h, b):
        h = h / h.norm(dim=1, keepdim=True)  # <- origin
        return h.sum() + torch.histc(h.detach()).max()

    return after_unit(loss)


@case("forward", {"log"}, rows=[2], raises=ValueError)
def a_fatal_nan_after_many_harmless_ones():
    def fwd(m, b):
        first, second, third, fourth = b["y"].sqrt(), b["y"].log2(), b["y"].acos(), b["y"].rsqrt()
        mean = m.enc(b["size"].log())  # <- origin
        known = (first + second + third + fourth).isfinite()
        return D.Normal(mean, 1).log_prob(b["x"])[known].sum()

    return loop(Net(fwd, enc=lin()), spoilt("size", (2, 0), -1, size=torch.ones(6, 4) * 2))


@case("forward", {"div"}, rows=[3], raises=RuntimeError)
def a_check_that_is_wrapped_in_another_exception():
    def loss(m, h, b):
        try:
            return D.Normal(h / h.norm(dim=1, keepdim=True), 1).log_prob(b["y"]).sum()  # <- origin
        except ValueError as error:
            raise RuntimeError("the policy has collapsed") from error

    return after_unit(loss)


@case("backward", {"sqrt"}, rows=[3], module=None, raises=AssertionError)
def own_check_of_the_gradients():
    model = lin()
    optimizer = torch.optim.SGD(model.parameters(), 0.01)

    def step(b):
        optimizer.zero_grad()
        model(b["x"]).square().sum(1).sqrt().mean().backward()  # <- origin
        assert all(p.grad.isfinite().all() for p in model.parameters())
        optimizer.step()

    return model, optimizer, step, spoilt("x", 3, 0)


@case("backward", {"sqrt"}, rows=[3], module=None, raises=RuntimeError)
def anomaly_detection_is_on():
    model = lin()
    optimizer = torch.optim.SGD(model.parameters(), 0.01)

    def step(b):
        optimizer.zero_grad()
        with torch.autograd.set_detect_anomaly(True):
            model(b["x"]).square().sum(1).sqrt().mean().backward()  # <- origin
        optimizer.step()

    return model, optimizer, step, spoilt("x", 3, 0)


@case("forward", {"log"}, rows=[3], module=None, raises=SystemExit)
def exit_after_the_update():
    model = lin()
    optimizer = torch.optim.SGD(model.parameters(), 0.01)

    def step(b):
        optimizer.zero_grad()
        loss = model(b["x"]).sum() + b["x"].abs().log().sum()  # <- origin
        loss.backward()
        optimizer.step()
        if loss.isinf():
            raise SystemExit("diverged")

    return model, optimizer, step, spoilt("x", 3, 0)


@case("forward", {"div"}, rows=[3], module=None, raises=RuntimeError)
def generator_fails_after_the_discriminators_update():
    parts = nn.ModuleDict({"g": lin(), "d": nn.Sequential(lin(4, 1), nn.Sigmoid())})
    one, other = (torch.optim.SGD(part.parameters(), 0.01) for part in parts.values())

    def step(b):
        other.zero_grad()
        F.binary_cross_entropy(parts.d(b["y"]), torch.ones(len(b["y"]), 1)).backward()
        other.step()
        one.zero_grad()
        fake = parts.g(b["x"]) / b["x"].norm(dim=1, keepdim=True)  # <- origin
        F.binary_cross_entropy(parts.d(fake), torch.ones(len(fake), 1)).backward()
        one.step()

    return parts, [one, other], step, spoilt("x", 3, 0)


# ---------------------------------------------------------------- no NaN: the origin is the operator that refuses

LABELS = torch.arange(6) % 4


@refusal({"nll_loss_forward"}, rows=[4], raises=IndexError, says=r"label -1 at \[4\](.|\n)*ignore_index=-1")
def a_negative_label():
    def fwd(m, b):
        return F.cross_entropy(m.enc(b["x"]), b["t"])  # <- origin

    return loop(Net(fwd, enc=lin()), spoilt("t", 4, -1, t=LABELS))


@refusal({"nll_loss_forward"}, rows=[2], raises=IndexError, module="loss", says=r"label 255 .*4 classes")
def a_bad_label_among_flattened_tokens_beside_a_harmless_nan():
    def fwd(m, b):
        scores = m.enc(b["y"].log().nan_to_num()[..., None] * b["x"][:, None])
        return m.loss(scores.flatten(0, 1), b["t"].flatten())  # <- origin

    return loop(Net(fwd, enc=lin(), loss=nn.CrossEntropyLoss()), spoilt("t", (2, 1), 255, t=LABELS[:4].repeat(6, 1)))


@refusal({"one_hot"}, rows=[5], raises=RuntimeError, says=r"label 7 at \[5\]; there are 4 classes")
def one_hot_of_too_large_a_label():
    def fwd(m, b):
        return (m.enc(b["x"]) * F.one_hot(b["t"], 4)).sum()  # <- origin

    return loop(Net(fwd, enc=lin()), spoilt("t", 5, 7, t=LABELS))


@refusal({"one_hot"}, rows=[0], raises=RuntimeError, says=r"label -100 at \[0\]")
def one_hot_of_an_ignored_label():
    def fwd(m, b):
        return (m.enc(b["x"]) * F.one_hot(b["t"], num_classes=4)).sum()  # <- origin

    return loop(Net(fwd, enc=lin()), spoilt("t", 0, -100, t=LABELS))


@refusal({"gather"}, rows=[1], raises=RuntimeError, says=r"index -100 at \[1, 0\].*size 4")
def gather_at_an_ignored_label():
    def fwd(m, b):
        return m.enc(b["x"]).log_softmax(1).gather(1, b["t"][:, None]).sum()  # <- origin

    return loop(Net(fwd, enc=lin()), spoilt("t", 1, -100, t=LABELS))


@refusal({"scatter"}, rows=[2, 3], raises=RuntimeError, says="index 4 at")
def scatter_for_label_smoothing():
    def fwd(m, b):
        smooth = torch.full_like(b["x"], 0.1).scatter_(1, b["t"][:, None], 0.7)  # <- origin
        return (m.enc(b["x"]) * smooth).sum()

    return loop(Net(fwd, enc=lin()), spoilt("t", slice(2, 4), 4, t=LABELS))


@refusal({"index"}, rows=[3], raises=IndexError, says=r"index 4 at \[3\].*size 4")
def a_timestep_past_the_schedule():
    def fwd(m, b):
        return (m.enc(b["x"]) * torch.linspace(0, 1, 4)[b["t"], None]).sum()  # <- origin

    return loop(Net(fwd, enc=lin()), spoilt("t", 3, 4, t=LABELS))


@refusal({"index_add"}, rows=[3], raises=(IndexError, RuntimeError), says="index 9 at")
def a_message_to_a_node_that_is_not_there():
    def fwd(m, b):
        return torch.zeros(4, 4).index_add(0, b["t"], m.enc(b["x"])).sum()  # <- origin

    return loop(Net(fwd, enc=lin()), spoilt("t", 3, 9, t=LABELS))


@refusal({"embedding_bag"}, rows=[4], module="bag", raises=(IndexError, RuntimeError), says="id 50 at.* 10 rows")
def a_bag_with_an_unknown_id():
    def fwd(m, b):
        return m.bag(b["ids"]).sum()  # <- origin

    return loop(Net(fwd, bag=nn.EmbeddingBag(10, 2)), spoilt("ids", (4, 2), 50, ids=LABELS.repeat(6, 1)))


@refusal({"embedding"}, module="places", raises=IndexError, says="id 4 at.* 4 rows")
def a_sequence_longer_than_its_positions():
    def fwd(m, b):
        return (b["x"][..., None] + m.places(torch.arange(b["x"].shape[1]))).sum()  # <- origin

    return loop(Net(fwd, places=nn.Embedding(4, 2)), data(2) + data(1, cols=6))


@refusal({"binary_cross_entropy"}, rows=[2], raises=RuntimeError, says=r"target 255 at \[2, 1\]")
def bce_of_a_mask_that_was_not_scaled():
    def fwd(m, b):
        return F.binary_cross_entropy(m.enc(b["x"]).sigmoid(), b["t"])  # <- origin

    return loop(Net(fwd, enc=lin()), spoilt("t", (2, 1), 255, t=torch.ones(6, 4)))


@refusal({"binary_cross_entropy"}, rows=[5], raises=RuntimeError, says=r"input 1\.0000001 ")
def bce_of_a_hair_above_one():
    def fwd(m, b):
        return F.binary_cross_entropy(b["p"] * m.gain, torch.ones_like(b["p"]))  # <- origin

    model = Net(fwd, gain=nn.Parameter(torch.ones(())))
    return loop(model, spoilt("p", 5, 1 + 1e-7, p=torch.ones(6) / 2), torch.optim.SGD(model.parameters(), 0))


@refusal({"multinomial"}, rows=[1], raises=RuntimeError, says="sum of weights 0 at")
def multinomial_of_no_weight():
    def fwd(m, b):
        weights = m.enc(b["x"]).square()
        return weights.gather(1, torch.multinomial(weights, 1)).sum()  # <- origin

    return loop(Net(fwd, enc=lin()), spoilt("x", 1, 0))


@refusal({"linalg_inv"}, rows=[4], raises=torch.linalg.LinAlgError, says="singular")
def inverse_of_a_flat_pose():
    def fwd(m, b):
        return torch.inverse(torch.diag_embed(m.enc(b["x"]))).sum()  # <- origin

    return loop(Net(fwd, enc=lin()), spoilt("x", 4, 0))


@refusal({"linalg_solve"}, rows=[4], raises=torch.linalg.LinAlgError, says="singular")
def solve_of_a_singular_system():
    def fwd(m, b):
        return torch.linalg.solve(torch.diag_embed(m.enc(b["x"])), b["y"]).sum()  # <- origin

    return loop(Net(fwd, enc=lin()), spoilt("x", 4, 0))


@refusal(
    {"gt", "ge", "le", "and", "bitwise_and"},
    rows=[2],
    raises=ValueError,
    says=r"Beta's sample is 1\.5 .*between 0 and 1",
)
def an_action_outside_betas_support():
    def fwd(m, b):
        return D.Beta(m.enc(b["x"]).exp(), 2.0).log_prob(b["a"]).sum()  # <- origin

    return loop(Net(fwd, enc=lin()), spoilt("a", (2, 0), 1.5, a=torch.ones(6, 4) / 2))


@refusal({"normal"}, rows=[3], raises=RuntimeError, says=r"standard deviation -0\.5 at \[3, 1\]")
def noise_of_a_negative_spread():
    def fwd(m, b):
        return (m.enc(b["x"]) * torch.normal(b["y"], b["s"])).sum()  # <- origin

    return loop(Net(fwd, enc=lin()), spoilt("s", (3, 1), -0.5, s=torch.ones(6, 4)))


@refusal({"bernoulli"}, rows=[3], raises=RuntimeError, says=r"probability 1\.5 at \[3, 1\]")
def bernoulli_above_one():
    def fwd(m, b):
        return (m.enc(b["x"]) * torch.bernoulli(b["s"])).sum()  # <- origin

    return loop(Net(fwd, enc=lin()), spoilt("s", (3, 1), 1.5, s=torch.ones(6, 4)))


@refusal({"pack_padded_sequence"}, rows=[5], raises=RuntimeError, says=r"length 0 at")
def an_empty_sequence_is_packed():
    def fwd(m, b):
        packed = nn.utils.rnn.pack_padded_sequence(b["x"][..., None], b["n"], True, enforce_sorted=False)  # <- origin
        return m.rnn(packed)[1].sum()

    return loop(Net(fwd, rnn=nn.GRU(1, 2)), spoilt("n", 5, 0, n=LABELS + 1))


@refusal({"select"}, rows=[2], raises=IndexError, says="index 9")
def a_loop_that_indexes_by_each_label():
    def fwd(m, b):
        return sum(row[label] for row, label in zip(m.enc(b["x"]), b["t"], strict=True))  # <- origin

    return loop(Net(fwd, enc=lin()), spoilt("t", 2, 9, t=LABELS))


@refusal({"linalg_cholesky"}, rows=[4], raises=torch.linalg.LinAlgError, says="finite, but not positive")
def a_singular_matrix_beside_a_harmless_nan():
    def fwd(m, b):
        cov = torch.diag_embed(m.enc(b["x"]).square())
        known = b["y"].log().isfinite()
        return torch.linalg.cholesky(cov).sum(1)[known].sum()  # <- origin

    return loop(Net(fwd, enc=lin()), spoilt("x", 4, 0))


CHECKS = {"gt", "ge", "le", "lt", "eq", "and", "bitwise_and", "all", "linalg_cholesky_ex", "remainder", "bitwise_or"}


@refusal(CHECKS, rows=[4], raises=ValueError, says=r"covariance_matrix is invalid at \[4\]; it must be positive-def")
def a_covariance_that_is_singular():
    def fwd(m, b):
        return D.MultivariateNormal(b["y"], torch.diag_embed(m.enc(b["x"]).square())).entropy().sum()  # <- origin

    return loop(Net(fwd, enc=lin()), spoilt("x", 4, 0))


@refusal(CHECKS, rows=[1], raises=ValueError, says=r"sample is 4 at \[1\]; it must be a whole number, between 0 and 3")
def an_action_that_the_policy_lacks():
    def fwd(m, b):
        return D.Categorical(logits=m.enc(b["x"])).log_prob(b["t"]).sum()  # <- origin

    return loop(Net(fwd, enc=lin()), spoilt("t", 1, 4, t=LABELS))


@refusal(CHECKS, rows=[0], raises=ValueError, says=r"the sum of Dirichlet's sample is 1.25 at \[0\]; it must be 1")
def shares_that_do_not_add_up():
    def fwd(m, b):
        return D.Dirichlet(m.enc(b["x"]).exp()).log_prob(b["p"]).sum()  # <- origin

    return loop(Net(fwd, enc=lin()), spoilt("p", (0, 2), 0.5, p=torch.ones(6, 4) / 4))


@refusal(CHECKS, rows=[3], raises=ValueError, says=r"sample is 0.5 at \[3, 1\]; it must be 0 or 1")
def a_grey_pixel_under_a_bernoulli():
    def fwd(m, b):
        return D.Independent(D.Bernoulli(logits=m.enc(b["x"])), 1).log_prob(b["p"]).sum()  # <- origin

    return loop(Net(fwd, enc=lin()), spoilt("p", (3, 1), 0.5, p=torch.ones(6, 4)))
