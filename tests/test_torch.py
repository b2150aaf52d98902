"""What `sapwood._torch` assumes of torch's private names. Those of DDP and FSDP2 are in guard/test_ranks.py."""

import collections
import importlib
import pickle
import sys
import zipfile

import pytest
import torch
from torch import nn

from sapwood import _torch

aten = torch.ops.aten


class Spy(_torch.DispatchMode):
    def __init__(self, look):
        super().__init__()
        self.look, self.seen = look, []

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        self.seen.append(self.look(operator))
        return operator(*args, **kwargs or {})


def codes_on_the_stack(*_):
    frame, codes = sys._getframe(), []
    while frame:
        codes.append(frame.f_code)
        frame = frame.f_back
    return codes


def test_registered_containers():
    flatten, unflatten, keys = _torch.pytree_node(collections.OrderedDict)
    children, context = flatten(collections.OrderedDict(b=1, a=2))
    assert unflatten(children, context) == {"b": 1, "a": 2} and keys(collections.OrderedDict(b=1)) == ["b"]
    assert _torch.pytree_node(int) is None


def test_a_modules_tables():
    norm = nn.BatchNorm1d(2)
    norm.register_buffer("scratch", torch.ones(1), persistent=False)
    children, parameters, buffers = _torch.members(norm)
    assert (dict(children), parameters, buffers) == ({}, dict(norm.named_parameters()), dict(norm.named_buffers()))
    assert _torch.unsaved_buffers(norm) == {"scratch"}
    assert _torch.wrapped(torch.compile(norm)) is norm and _torch.wrapped(norm) is None
    assert _torch.unwrap(torch.compile(nn.DataParallel(norm))) is norm


def test_tensors():
    tensor = torch.ones(2, 2)
    assert _torch.version(tensor) < _torch.version(tensor.add_(1))
    with torch.inference_mode():
        assert _torch.version(torch.ones(1)) == 0
    assert _torch.coo_values(tensor.to_sparse()).tolist() == [2] * 4
    assert _torch.local(tensor) is tensor and not _torch.is_sharded(tensor) and not _torch.is_wrapper(tensor)
    assert [norm.item() for norm in _torch.norms([tensor, torch.ones(1)])] == [4, 1]
    assert _torch.is_zero(torch._efficientzerotensor(2)) and not _torch.is_zero(tensor)
    (copy,) = _torch.clones([tensor])
    assert copy.equal(tensor) and not _torch.is_freed(copy)
    copy.untyped_storage().resize_(0)
    assert _torch.is_freed(copy)


def test_schemas():
    assert _torch.schema(aten.add_.Tensor).written == ("self",) and _torch.schema(aten.add.out).out == ("out",)
    assert _torch.schema(aten.native_batch_norm.default).written == ("running_mean", "running_var")
    assert _torch.schema(aten.native_batch_norm_backward.default).written == ()
    assert _torch.schema(aten._fused_adam_.default).written[0] == "self"
    assert _torch.schema(aten.t.default).is_view and _torch.schema(aten.squeeze_.default).is_view
    assert _torch.is_dispatched(aten.log.default) and not _torch.is_dispatched(aten.save.default)


def test_a_node_is_numbered_before_its_operator_is_dispatched():
    x = torch.ones(1, requires_grad=True)
    with Spy(lambda _: _torch.next_node_number()) as spy:
        y = x.sqrt()
    assert _torch.node_number(y.grad_fn) == spy.seen[0] - 1


def test_the_running_node_and_its_input():
    x = torch.full((1,), 0.5, requires_grad=True)
    y = x.acos()
    assert _torch.running_node() is None and _torch.saved_input(y.grad_fn).equal(x)
    assert _torch.saved_input(x.exp().grad_fn) is None and _torch.saved_input((-x).sqrt().grad_fn) is None
    assert torch.allclose(_torch.saved_input(x.sqrt().grad_fn), x)
    with Spy(lambda _: _torch.running_node()) as spy:
        y.backward()
    assert y.grad_fn in spy.seen


def test_the_frames_that_say_where_an_operator_ran():
    class Twice(torch.autograd.Function):
        forward = staticmethod(lambda ctx, x: x * 2)
        backward = staticmethod(lambda ctx, gradient: gradient * 2)

    with Spy(codes_on_the_stack) as spy:
        Twice.apply(nn.Linear(1, 1)(torch.ones(1))).backward()
    codes = {code for stack in spy.seen for code in stack}
    assert {_torch.MODULE_CALL_CODE, _torch.ENGINE_CODE} <= codes and codes & set(_torch.CUSTOM_BACKWARD_CODES)
    with torch.compiler.set_stance("force_eager"):
        assert any(map(_torch.is_compile_wrapper, torch.compile(codes_on_the_stack)()))


def test_unwatched_and_faking():
    with Spy(str) as spy, _torch.unwatched():
        torch.ones(1)
    assert spy.seen == [] and not _torch.is_faking()
    with torch._subclasses.FakeTensorMode():
        assert _torch.is_faking()


def test_a_mode_is_back_after_a_hidden_product():
    loss = torch.ones(3, requires_grad=True).sin().prod()
    _torch.hide_products([loss.grad_fn])
    with Spy(lambda operator: operator) as spy:
        loss.backward()
    assert aten.cos.default in spy.seen and aten.cumprod.default not in spy.seen


def test_what_a_saved_file_names(tmp_path):
    class Noting(pickle.Unpickler):
        def find_class(self, module, name):
            named.add(f"{module}.{name}")
            return lambda *_: None

        def persistent_load(self, _):
            return None

    tensor, named = torch.ones(2), set()
    tagged = torch.ones(1)
    tagged.tag = "an attribute"
    kinds = [
        tensor,
        tensor.to(torch.float8_e4m3fn),
        tensor.to_sparse(),
        tensor.to("meta"),
        nn.Parameter(tensor),
        tagged,
    ]
    torch.save(kinds, tmp_path / "saved.pt")
    with zipfile.ZipFile(tmp_path / "saved.pt") as archive, archive.open("saved/data.pkl") as pickled:
        Noting(pickled).load()
    builders = {name for name in named if "._" in name}
    assert len(builders) == 7 and builders <= {*_torch.TENSOR_BUILDERS, _torch.SUBCLASS_BUILDER}
    for module, names in _torch.SHARD_RECORDS.items():
        assert all(hasattr(importlib.import_module(module), name) for name in names)


def test_a_sparse_tensor_is_validated_only_after_it_is_built():
    build = _torch.TENSOR_BUILDERS["torch._utils._rebuild_sparse_tensor"]
    build(torch.sparse_coo, (torch.tensor([[5]]), torch.ones(1), (2,), False))
    with pytest.raises(RuntimeError, match="inconsistent with indices"), torch.sparse.check_sparse_tensor_invariants():
        _torch.validate_loaded_tensors()


def test_what_a_state_dict_notes():
    class Noting(nn.BatchNorm1d):
        def get_extra_state(self):
            return 1

    norm = Noting(2)
    state = norm.state_dict()
    assert _torch.EXTRA_STATE_SUFFIX in state and _torch.module_versions(state) == {"": {"version": 2}}
    assert _torch.module_versions(_torch.with_versions({}, {"a": 1})) == {"a": 1} and not _torch.module_versions({})
    assert f"{_torch.COMPILED_PART}.weight" in torch.compile(norm).state_dict()
    assert _torch.stored_members(vars(norm)).keys() == state.keys() - {_torch.EXTRA_STATE_SUFFIX}


def test_devices():
    assert _torch.has_device("cpu") and not _torch.has_device("cuda:99") and not _torch.has_device("unheard:0")
    assert (_torch.accelerator() or torch.device("cuda")).type != "cpu"
    assert _torch.accelerator() or not torch.cuda.is_available()


def test_views_and_transforms():
    tensor, seen = torch.ones(3, 2), []
    assert _torch.base_of(tensor[0]) is tensor and _torch.base_of(tensor) is None
    torch.vmap(lambda row: seen.append((_torch.is_in_transform(), _torch.untransformed(row).shape)) or row)(tensor)
    assert seen == [(True, (3, 2))] and not _torch.is_in_transform()


def test_what_is_known_of_kernels():
    forward, backward = (
        getattr(aten, f"_scaled_dot_product_efficient_attention{end}").default for end in ("", "_backward")
    )
    results = [result.name for result in forward._schema.returns]
    named = {name: name for name in _torch.schema(backward).arguments}
    assert _torch.padded_with_inf(_torch.schema(forward).name, {}, results) == "log_sumexp"
    assert _torch.padded_with_inf(_torch.schema(backward).name, named) == "logsumexp"
    assert _torch.padded_with_inf("logsumexp", named, results) is None
    assert _torch.decomposition(aten.silu.default)(torch.ones(1)).item() == pytest.approx(0.7310586)


def test_a_function_mode_leaves_and_joins_the_stack_below_others():
    class Noting(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, function, types, args=(), kwargs=None):
            seen.append(self)
            return function(*args, **kwargs or {})

    seen, ours, theirs = [], Noting(), Noting()
    with torch.device("meta"), theirs:
        _torch.put_on_stack(ours)
        made = torch.ones(1)
        removed = [_torch.take_off_stack(ours), _torch.take_off_stack(ours)]
        torch.ones(1)
    assert seen == [theirs, ours, theirs] and removed == [True, False] and made.is_meta


@pytest.mark.skipif(_torch.redispatch is None, reason="this torch cannot redispatch")
def test_a_mode_can_see_inside_a_function():
    class Entering(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, function, types, args=(), kwargs=None):
            seen.append(function)
            with self:
                return _torch.redispatch(function, types, args, kwargs or {})

    seen, tensor = [], torch.ones(1)
    with Entering():
        nn.functional.relu(tensor)
    assert seen == [nn.functional.relu, torch.relu]


def test_a_distribution_checks_values_in_its_own_methods():
    normal = torch.distributions.Normal
    for name, refused in zip(
        _torch.VALIDATIONS,
        [lambda: normal(0.0, -1.0, True), lambda: normal(0.0, 1.0, True).log_prob(torch.tensor(torch.nan))],
        strict=True,
    ):
        with pytest.raises(ValueError) as caught:
            refused()
        assert caught.traceback[-1].frame.code.raw is vars(torch.distributions.Distribution)[name].__code__


def test_autocast_state():
    with torch.autocast("cpu", torch.bfloat16):
        assert _torch.autocast_state() == (("cpu", torch.bfloat16),)
    assert _torch.autocast_state() == ()


@pytest.mark.filterwarnings("ignore:.*use of fork")
@pytest.mark.parametrize("workers", [0, 1])
def test_the_indices_that_a_loader_has_drawn(monkeypatch, workers):
    noting = _torch.noting_indices(getattr(_torch.LoaderIterator, _torch.NEXT_INDEX))
    monkeypatch.setattr(_torch.LoaderIterator, _torch.NEXT_INDEX, noting)
    batches = iter(torch.utils.data.DataLoader(range(6), 2, shuffle=True, num_workers=workers, collate_fn=tuple))
    assert [tuple(_torch.yielded_indices(batches)) == batch for batch in batches] == [True] * 3
    assert _torch.collate_of(batches) is tuple


def test_what_a_node_has_saved():
    x = torch.full((1,), 4.0, requires_grad=True)
    root = x.sqrt()
    assert _torch.saved(root.grad_fn, "result") == 2 and _torch.saved(root.grad_fn, "other") is None
    root.backward()
    assert _torch.saved(root.grad_fn, "result") is None


@pytest.mark.parametrize(
    ("run", "expected"),
    [
        (lambda y, x: y.backward(), (False, True, False)),
        (lambda y, x: y.backward(torch.ones(1), retain_graph=True), (True, True, True)),
        (lambda y, x: torch.autograd.grad(y, x), (False, False, False)),
        (lambda y, x: torch.autograd.grad([y], [x], [torch.ones(1)], create_graph=True), (True, False, True)),
    ],
)
def test_what_the_engine_is_asked(monkeypatch, run, expected):
    engine, seen = getattr(torch.autograd, _torch.RUN_ENGINE), []

    def spy(*args, **kwargs):
        seen.append(_torch.engine_call(args, kwargs, sys._getframe(1)))
        return engine(*args, **kwargs)

    monkeypatch.setattr(torch.autograd, _torch.RUN_ENGINE, spy)
    x = torch.ones(1, requires_grad=True)
    run(y := x * 2, x)
    (call,) = seen
    assert call.roots[0] is y and (call.keeps_graph, call.accumulates, call.is_seeded) == expected


def test_a_leafs_hooks():
    leaf = torch.ones(1, requires_grad=True)
    with leaf.register_post_accumulate_grad_hook(print):
        assert _torch.count_gradient_hooks(leaf) == 1
    assert _torch.count_gradient_hooks(leaf) == _torch.count_gradient_hooks(torch.ones(1)) == 0


def test_the_callees_of_a_function_that_passes_through_are_compiled():
    def callee(x):
        return x + 1, torch.compiler.is_compiling()

    @_torch.passing_through
    def passing(x):
        return torch.compiler.is_compiling(), callee(x)[1]

    def leaving(x):
        _torch.leave_graph()
        return x + 1

    assert torch.compile(passing, backend="eager")(torch.ones(1)) == (False, True)
    with pytest.raises(torch._dynamo.exc.Unsupported, match="graph_break"):
        torch.compile(leaving, backend="eager", fullgraph=True)(torch.ones(1))


def test_an_entry_in_the_table_of_hooks_is_a_hook():
    optimizer, calls = torch.optim.SGD(nn.Linear(1, 1).parameters()), []
    _torch.step_pre_hooks(optimizer)["any key"] = lambda *arguments: calls.append(arguments)
    optimizer.step()
    assert calls == [(optimizer, (optimizer,), {})]


def test_an_uncompiled_function_is_left_alone():
    def compiling(x):
        return x + 1, torch.compiler.is_compiling()

    assert torch.compile(compiling, backend="eager")(torch.ones(1))[1]
    torch.compiler.reset()
    assert not torch.compile(_torch.uncompiled(compiling), backend="eager")(torch.ones(1))[1]


def test_an_uncompiled_function_knows_its_caller():
    assert _torch.uncompiled(lambda: _torch.caller())() is sys._getframe()


def test_a_scaler_can_unscale_again_from_an_earlier_state():
    model, scaler = nn.Linear(1, 1), torch.amp.GradScaler("cpu", init_scale=4)
    optimizer = torch.optim.SGD(model.parameters())
    scaler.scale(model(torch.ones(1))).backward()
    state = _torch.scaler_state(scaler)
    assert _torch.scale_in(state) == 4
    for _ in range(2):
        scaler.unscale_(optimizer)
        _torch.set_scaler_state(scaler, state)
    assert model.bias.grad == 1 / 4


def test_the_cpu_allocators_failure_is_known_by_its_words():
    with pytest.raises(RuntimeError) as caught:
        torch.empty(2**60, dtype=torch.uint8)
    assert _torch.is_out_of_memory(caught.value) and not _torch.is_out_of_memory(RuntimeError("shapes differ"))


def test_each_clipping_function_calls_what_is_in_its_cell(monkeypatch):
    names = [_torch.argument_names(cell.cell_contents)[:2] for cell in _torch.CLIP_CELLS]
    assert names == [("parameters", "max_norm"), ("parameters", "clip_value"), ("parameters", "max_norm")]
    for number, cell in enumerate(_torch.CLIP_CELLS):
        monkeypatch.setattr(cell, "cell_contents", lambda *_, number=number: number)
    functions = nn.utils.clip_grad_norm_, nn.utils.clip_grad_value_, nn.utils.clip_grads_with_norm_
    assert [function([], 1.0) for function in functions] == [0, 1, 2]


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    "trace",
    [
        lambda f: torch.jit.trace(f, torch.ones(1), check_trace=False),
        torch.fx.symbolic_trace,
        lambda f: importlib.import_module("torch.fx.experimental.proxy_tensor").make_fx(f)(torch.ones(1)),
    ],
    ids=["jit", "fx", "make_fx"],
)
def test_tracing_shows(trace):
    seen = []
    trace(lambda x: seen.append(_torch.is_tracing()) or x + 1)
    assert seen == [True] and not _torch.is_tracing()
