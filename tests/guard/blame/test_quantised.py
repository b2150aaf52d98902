"""Packed 4-bit weights are no numbers, and a float8 wrapper does not lose an origin."""

import dataclasses

import pytest
import torch
from torch import nn

import sapwood as sw
from sapwood._finite import exact
from sapwood._tensors import floating_values
from tests.guard.steps import batch, fault

STORAGES = [torch.bfloat16, torch.float16, torch.float32]


def packed(dtype, rows=4, columns=8):
    """Two weights to a byte. The first bytes are a NaN in each of the types."""
    codes = torch.randint(0, 256, (rows, columns // 2), dtype=torch.uint8)
    codes[0] = 255
    weight = nn.Parameter(codes.view(dtype), requires_grad=False)
    weight.quant_state = object()
    return weight


@torch.library.custom_op("sapwood_tests::packed_linear", mutates_args=())
def packed_linear(x: torch.Tensor, weight: torch.Tensor) -> torch.Tensor:
    """One operator that is given the packed bits, as `bitsandbytes::gemm_4bit` is."""
    codes = weight.view(torch.uint8).view(4, -1)
    return x @ (torch.cat([codes >> 4, codes & 15], 1) / 15 - 0.5)


class QLoRA(nn.Module):
    def __init__(self, dtype, fetch):
        super().__init__()
        self.weight = packed(dtype)
        self.adapter = nn.Linear(4, 8, bias=False)
        self.fetch = fetch

    def forward(self, x):
        h = packed_linear(x / x.norm(dim=1, keepdim=True), self.fetch(self.weight))
        return (h + self.adapter(x)).square().mean()


def guarded(model, loss_of=None):
    optimizer = torch.optim.AdamW([p for p in model.parameters() if p.requires_grad])

    @sw.Guard(model, optimizer)
    def step(x):
        optimizer.zero_grad()
        loss = loss_of(x) if loss_of else model(x)
        loss.backward()
        optimizer.step()
        return loss

    return step


@pytest.mark.parametrize("dtype", STORAGES)
def test_packed_weights_and_their_views_have_no_floating_values(dtype):
    weight = packed(dtype)
    assert weight.isnan().any()
    assert not any(exact.find([weight, weight.detach(), weight.data.t(), weight[0]]))


def test_the_neighbours_of_packed_weights_in_a_flat_parameter_are_still_read():
    flat = torch.full((8,), torch.nan)
    weight = nn.Parameter(flat[:4], requires_grad=False)
    weight.quant_state = object()
    assert floating_values(weight) is None
    assert [found.nan for found in exact.find([flat[:4], flat[4:], flat])] == [False, True, True]


def test_weights_that_are_not_quantised_yet_are_read():
    weight = nn.Parameter(torch.full((4,), torch.nan), requires_grad=False)
    weight.quant_state = None
    assert exact.find([weight])[0].nan


@pytest.mark.parametrize("fetch", [lambda w: w, lambda w: w.data.view(-1, 1), torch.clone], ids=["own", "view", "copy"])
@pytest.mark.parametrize("dtype", STORAGES)
def test_packed_weights_are_neither_a_fault_nor_an_origin(dtype, fetch):
    step = guarded(QLoRA(dtype, fetch))
    step(batch()["x"])
    finding = fault(step, batch(3)["x"])
    assert (finding.op, finding.rows, finding.weights, finding.notes) == ("div", [3], "intact", ())


@pytest.mark.parametrize("dtype", STORAGES)
def test_the_watch_lets_packed_weights_train(dtype):
    model = QLoRA(dtype, lambda weight: weight)
    optimizer = torch.optim.AdamW(model.adapter.parameters())
    with sw.watch() as guard:
        for x in torch.randn(3, 8, 4):
            optimizer.zero_grad()
            model(x).backward()
            optimizer.step()
    assert not guard.findings


class Float8(torch.Tensor):
    """Casts its values back in its own dispatch, where `to` arrives as an operator that is declared as a view."""

    __torch_function__ = torch._C._disabled_torch_function_impl

    def __new__(cls, values):
        self = torch.Tensor._make_wrapper_subclass(cls, values.shape, dtype=values.dtype)
        self.inner = values.to(torch.float8_e5m2)
        return self

    def __tensor_flatten__(self):
        return ["inner"], None

    @staticmethod
    def __tensor_unflatten__(tensors, *_):
        return Float8(tensors["inner"])

    @classmethod
    def __torch_dispatch__(cls, operator, types, args, kwargs=None):
        return operator(*(each.inner.float() if isinstance(each, Float8) else each for each in args), **kwargs or {})


class Float8Matmul(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, weight):
        ctx.save_for_backward(x)
        return torch.mm(Float8(x), Float8(weight))

    @staticmethod
    def backward(ctx, gradient):
        return None, torch.mm(Float8(ctx.saved_tensors[0].t()), Float8(gradient))


def lengths(h):
    return h.float().square().sum(-1).sqrt().mean()


def test_an_origin_is_followed_through_a_wrappers_own_casts():
    model = nn.Linear(4, 4, bias=False)
    step = guarded(model, lambda x: lengths(Float8Matmul.apply(x, model.weight)))
    assert fault(step, batch(3)["x"]).origin == "backward of sqrt"


def test_an_origin_is_followed_through_a_cast_in_inference_mode():
    model = nn.Linear(4, 4)

    def loss_of(x):
        with torch.inference_mode():
            target = (x / x.norm(dim=1, keepdim=True)).double().t().reshape(-1).float()
        return (model(x).view(-1) - target.clone()).square().mean()

    assert fault(guarded(model, loss_of), batch(3)["x"]).op == "div"


class Planted(nn.Module):
    """Two layers. A row of zeros fails in the backward of sqrt after them, or in a division between them."""

    def __init__(self, linear, op):
        super().__init__()
        self.first, self.second, self.op = linear(), linear(), op

    def forward(self, x):
        h = self.first(x)
        if self.op == "div":
            h = h / h.abs().sum(-1, keepdim=True)
        return lengths(self.second(h))


def assert_named(model, op):
    step = guarded(model)
    x = torch.randn(16, 64)
    step(x)
    x[3] = 0
    finding = fault(step, x)
    assert (finding.op, finding.file, finding.weights, finding.notes) == (op, __file__, "intact", ()), finding
    assert finding.rows == [3]


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("op", ["sqrt", "div"])
@pytest.mark.parametrize("recipe", ["tensorwise", "rowwise"])
def test_float8_training_with_torchao(recipe, op):
    float8 = pytest.importorskip("torchao.float8")
    config = dataclasses.replace(float8.Float8LinearConfig.from_recipe_name(recipe), emulate=True)
    model = float8.convert_to_float8_training(Planted(lambda: nn.Linear(64, 64, bias=False), op), config=config)
    assert type(model.first) is not nn.Linear
    assert_named(model, op)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("op", ["sqrt", "div"])
@pytest.mark.parametrize("storage", [torch.uint8, *STORAGES])
def test_qlora_with_bitsandbytes_and_peft(storage, op):
    bitsandbytes, peft = pytest.importorskip("bitsandbytes"), pytest.importorskip("peft")

    def linear():
        layer = bitsandbytes.nn.Linear4bit(64, 64, False, torch.float32, quant_type="nf4", quant_storage=storage)
        return layer.to("cpu")

    model = Planted(linear, op)
    model.is_loaded_in_4bit = True
    model = peft.get_peft_model(model, peft.LoraConfig(target_modules=["first", "second"]))
    weights = [p for p in model.parameters() if getattr(p, "quant_state", None) is not None]
    assert len(weights) == 2 and (storage is torch.uint8 or any(weight.isnan().any() for weight in weights))
    assert_named(model, op)
