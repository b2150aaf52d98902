"""Every private torch name, and what differs between its versions. `tests/test_torch.py` checks what is assumed."""

import contextlib
import copy
import functools
import sys
import weakref
from collections import OrderedDict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from types import CodeType, FrameType
from typing import Any, TypeVar, cast

import torch
from torch import Tensor, nn
from torch.autograd.function import BackwardCFunction
from torch.autograd.graph import Node
from torch.utils import _python_dispatch, _pytree

F = TypeVar("F", bound=Callable[..., Any])

# Containers

Flatten = Callable[[Any], tuple[list[Any], Any]]
Unflatten = Callable[[Iterable[Any], Any], Any]


def pytree_node(cls: type) -> tuple[Flatten, Unflatten, Callable[[Any], list[Any] | None]] | None:
    """How torch opens `cls`, if it is registered there: flatten, unflatten, and the children's keys if it has any."""
    node = _pytree.SUPPORTED_NODES.get(cls)
    if node is None:
        return None

    def keys(container: Any) -> list[Any] | None:
        if node.flatten_with_keys_fn is None:
            return None
        entries = [entry for entry, _ in node.flatten_with_keys_fn(container)[0]]
        return [next((getattr(e, a) for a in ("key", "name", "idx") if hasattr(e, a)), e) for e in entries]

    return node.flatten_fn, node.unflatten_fn, keys


# Pickles

TENSOR_BUILDERS: dict[str, Callable[..., Any]] = {
    **{
        f"torch._utils._rebuild_{kind}": getattr(torch._utils, f"_rebuild_{kind}")
        for kind in ("tensor", "tensor_v2", "tensor_v3", "sparse_tensor", "qtensor", "meta_tensor_no_storage")
    },
    "torch._utils._rebuild_parameter": lambda values, *_: values,
    "torch._utils._rebuild_parameter_with_state": lambda values, *_: values,
    "torch.serialization._get_layout": torch.serialization._get_layout,
}
"""The functions by which a `torch.save` file makes its tensors, by the names that it gives them."""

SUBCLASS_BUILDER = "torch._tensor._rebuild_from_type_v2"
"""Its arguments are one of those functions, a class, that function's arguments, and attributes."""

_DCP = "torch.distributed.checkpoint"
SHARD_RECORDS = {
    f"{_DCP}.metadata": {
        *("Metadata", "MetadataIndex", "StorageMeta", "TensorStorageMetadata", "ChunkStorageMetadata"),
        *("TensorProperties", "_MEM_FORMAT_ENCODING"),
    },
    f"{_DCP}.filesystem": {"_StorageInfo"},
    f"{_DCP}.storage": {"WriteResult"},
    "torch": {"Size", *(name for name, value in vars(torch).items() if isinstance(value, torch.dtype))},
    "torch.serialization": {"_get_layout"},
}
"""All that the metadata of a folder of shards may name, by module."""

validate_loaded_tensors = torch._utils._validate_loaded_sparse_tensors


def stored_members(fields: Mapping[Any, Any]) -> dict[Any, Any]:
    """The parameters, buffers, submodules and other tensors among a pickled module's attributes, if it is a module."""
    tables = [fields.get(name) for name in ("_parameters", "_buffers", "_modules")]
    named = {name: value for table in tables if isinstance(table, dict) for name, value in table.items()}
    others = {name: value for name, value in fields.items() if isinstance(value, Tensor)}
    return {name: value for name, value in (named | others).items() if value is not None} if named else {}


# Modules


def wrapped(module: nn.Module) -> nn.Module | None:
    """The module inside DataParallel, DDP or a `torch.compile` wrapper; None for any other module."""
    if isinstance(module, (nn.DataParallel, nn.parallel.DistributedDataParallel)):
        return module._modules["module"]
    children = module._modules  # no dict in a scripted module
    return children["_orig_mod"] if "_orig_mod" in children else None  # noqa: SIM401


def unwrap(module: nn.Module) -> nn.Module:
    """The module inside any outer wrappers."""
    while (inner := wrapped(module)) is not None:
        module = inner
    return module


def members(module: nn.Module) -> tuple[Mapping[str, nn.Module | None], dict[str, Any], dict[str, Any]]:
    """A module's own tables of children, parameters and buffers: several times faster than `parameters()`."""
    return module._modules, module._parameters, module._buffers


COMPILED_PART = "_orig_mod"
"""What `torch.compile` adds to the names of a module's parts."""

EXTRA_STATE_SUFFIX = "_extra_state"
"""Ends the key of what `get_extra_state` gave, in a state dict."""


def module_versions(state: Mapping[str, Any]) -> Mapping[str, Any]:
    """What a state dict notes beside its items: the version of each submodule, by its name."""
    return getattr(state, "_metadata", {})


def with_versions(items: Mapping[str, Any], versions: Mapping[str, Any]) -> Any:
    """A state dict of `items` with these `module_versions`."""
    state = OrderedDict(items)
    vars(state)["_metadata"] = OrderedDict(versions)
    return state


def unsaved_buffers(module: nn.Module) -> set[str]:
    """The names of a module's own buffers that its `state_dict` leaves out."""
    return module._non_persistent_buffers_set


# Tensors


@functools.cache
def accelerator() -> torch.device | None:
    """The kind of accelerator that torch was built for, whether this machine has one or not."""
    try:
        return torch.accelerator.current_accelerator()
    except RuntimeError:  # how torch 2.6 says that there is none
        return None


def has_device(name: str) -> bool:
    """Whether this machine has the device of this name, which may be of a kind that this torch has never heard of."""
    try:
        device = torch.device(name)
        module = torch.get_device_module(device)
    except RuntimeError:
        return False
    return bool(module.is_available() and (device.index or 0) < module.device_count())


def version(tensor: Tensor) -> int:
    """A number that grows with each declared in-place write."""
    return 0 if tensor.is_inference() else tensor._version


def coo_values(tensor: Tensor) -> Tensor:
    """The stored values of a sparse COO tensor, coalesced or not."""
    return tensor._values()


def is_sharded(value: object) -> bool:
    """Whether this is a DTensor. It does not import them, which takes a second."""
    return isinstance(value, Tensor) and hasattr(value, "_local_tensor")


def local(tensor: Tensor) -> Tensor:
    """This rank's part of a DTensor; any other tensor itself."""
    return getattr(tensor, "_local_tensor", tensor)


def untransformed(tensor: Tensor) -> Tensor:
    """The tensor inside the wrappers of `torch.func.grad` and `vmap`. Under `vmap` it holds all the samples."""
    while _is_transformed(tensor):
        tensor = torch._C._functorch.get_unwrapped(tensor)
    return tensor


_is_transformed = torch._C._functorch.is_functorch_wrapped_tensor


def base_of(tensor: Any) -> Tensor | None:
    """The tensor of which this one is a view."""
    return getattr(tensor, "_base", None)


def is_zero(tensor: Tensor) -> bool:
    """Whether this is autograd's tensor of zeros, which claims memory and has none: reading it is a segfault."""
    return tensor._is_zerotensor()


def is_wrapper(tensor: Tensor) -> bool:
    """Whether this is a subclass that holds its data in other tensors."""
    return _python_dispatch.is_traceable_wrapper_subclass(tensor)


def is_out_of_memory(error: BaseException) -> bool:
    """Whether memory ran out. On the CPU, torch says so only in the words of a RuntimeError."""
    words = ("can't allocate memory", "not enough memory", "out of memory", "allocation failed", "std::bad_alloc")
    said = isinstance(error, RuntimeError) and any(word in str(error) for word in words)
    return said or isinstance(error, MemoryError | torch.OutOfMemoryError)


def is_freed(tensor: Tensor) -> bool:
    """Whether a strided tensor has no memory behind it, as FSDP's gathered parameters have between steps."""
    return not tensor.data_ptr()


def norms(tensors: Sequence[Tensor]) -> tuple[Tensor, ...]:
    """The L2 norm of each tensor, in float32 or wider. For tensors of one device and type it is one kernel."""
    narrow = tensors[0].dtype.itemsize < 4
    return torch._foreach_norm(tuple(tensors), 2, dtype=torch.float32 if narrow else None)


def clones(tensors: Sequence[Tensor]) -> list[Tensor]:
    """A copy of each tensor, outside the graph. On an accelerator it is one kernel for all of one type."""
    with torch.no_grad():
        groups: dict[Any, list[Tensor]] = {}
        copies = {}
        for tensor in tensors:
            if tensor.is_cpu or type(tensor) is not Tensor or tensor.layout is not torch.strided:
                copies[id(tensor)] = tensor.clone()
            else:
                copies[id(tensor)] = torch.empty_like(tensor)
                groups.setdefault((tensor.device, tensor.dtype), []).append(tensor)
        for group in groups.values():
            torch._foreach_copy_([copies[id(tensor)] for tensor in group], group)
    return [copies[id(tensor)] for tensor in tensors]


# Operators

DispatchMode = _python_dispatch.TorchDispatchMode
Operator = torch._ops.OpOverload

_UNDECLARED_WRITES = ("running_mean", "running_var")


@dataclass(frozen=True)
class Schema:
    """What an operator declares. `written` names the arguments that it writes, BatchNorm's statistics included."""

    namespace: str
    name: str
    arguments: tuple[str, ...] = ()
    written: tuple[str, ...] = ()
    out: tuple[str, ...] = ()
    is_view: bool = False
    gives_tensors: bool = True


@functools.cache
def schema(operator: Any) -> Schema:
    if not isinstance(operator, Operator):  # `cond` and its kin have none
        return Schema(operator.namespace, operator.name())
    declared = operator._schema
    name = declared.name.partition("::")[2]
    updates_statistics = "batch_norm" in name and "backward" not in name
    undeclared = _UNDECLARED_WRITES if updates_statistics else ()
    written = [a for a in declared.arguments if (a.alias_info and a.alias_info.is_write) or a.name in undeclared]
    return Schema(
        operator.namespace,
        name,
        arguments=tuple(a.name for a in declared.arguments),
        written=tuple(a.name for a in written),
        out=tuple(a.name for a in written if a.kwarg_only),
        is_view=operator.is_view or torch.Tag.inplace_view in operator.tags,
        gives_tensors=bool(written) or any("Tensor" in str(result.type) for result in declared.returns),
    )


def padded_with_inf(operator_name: str, named: Mapping[str, Any], result: Any = None) -> Tensor | None:
    """The argument or result of a call that holds Inf by design: efficient attention pads its logsumexp with it."""
    if "efficient_attention" not in operator_name:
        return None
    return cast(Tensor | None, named.get("logsumexp") if "backward" in operator_name else result and result[1])


def decomposition(operator: Any) -> Callable[..., Any] | None:
    """The same computation in simpler operators, where torch has written it down."""
    from torch._decomp import decomposition_table

    return decomposition_table.get(operator)


def is_dispatched(operator: Any) -> bool:
    """Whether this is a tensor operator, and not a TorchScript built-in such as `aten.save`."""
    return isinstance(operator, Operator) and torch._C._dispatch_has_kernel(operator.name())


def is_faking() -> bool:
    """Whether operators run on fake tensors now, as they do while DTensor works out a sharding."""
    return torch._C._get_dispatch_mode(torch._C._TorchDispatchModeKey.FAKE) is not None


def unwatched() -> AbstractContextManager[Any]:
    """A block that no dispatch mode sees."""
    return _python_dispatch._disable_current_modes()


# Function modes, autocast and transforms


def take_off_stack(mode: object) -> bool:
    """Remove a function mode from this thread's stack, wherever in it that is. False if it is not there."""
    modes = [torch._C._pop_torch_function_stack() for _ in range(torch._C._len_torch_function_stack())]
    for other in reversed(modes):
        if other is not mode:
            torch._C._push_on_torch_function_stack(other)
    return any(other is mode for other in modes)


def put_on_stack(mode: object) -> None:
    """Put a function mode below those that a block has entered, and so will pop, and above the default device's."""
    if not torch._C._len_torch_function_stack():
        return torch._C._push_on_torch_function_stack(mode)
    modes = [torch._C._pop_torch_function_stack() for _ in range(torch._C._len_torch_function_stack())]
    default = getattr(torch._GLOBAL_DEVICE_CONTEXT, "device_context", None)
    modes.insert(len(modes) - (bool(modes) and modes[-1] is default), mode)
    for each in reversed(modes):
        torch._C._push_on_torch_function_stack(each)


def autocast_state() -> tuple[tuple[str, torch.dtype], ...]:
    """The types of device for which autocast is on, each with its dtype."""
    return tuple(
        [(kind, torch.get_autocast_dtype(kind)) for kind in _device_types() if torch.is_autocast_enabled(kind)]
    )


@functools.cache
def _device_types() -> tuple[str, ...]:
    return tuple(dict.fromkeys(("cpu", "cuda", torch._C._get_accelerator().type)))


def is_in_transform() -> bool:
    """Whether this thread is inside `vmap`, `torch.func.grad` or their like."""
    return torch._C._functorch.peek_interpreter_stack() is not None


# Data loaders

LoaderIterator = torch.utils.data.dataloader._BaseDataLoaderIter
NEXT_INDEX = "_next_index"
_drawn: "weakref.WeakKeyDictionary[Any, dict[int, Any]]" = weakref.WeakKeyDictionary()


def noting_indices(next_index: Callable[[Any], Any]) -> Callable[[Any], Any]:
    """A loader's `NEXT_INDEX` method, which now keeps what it draws for `yielded_indices`."""

    def noting(iterator: Any) -> Any:
        indices = next_index(iterator)
        drawn = _drawn.setdefault(iterator, {})
        drawn[getattr(iterator, "_send_idx", 0)] = copy.copy(indices)
        return indices

    return noting


def yielded_indices(iterator: Any) -> Any:
    """The dataset's indices of the batch that a loader has just given, if it is known which those are."""
    indices = _drawn.get(iterator, {}).pop(getattr(iterator, "_rcvd_idx", 1) - 1, None)
    is_known = getattr(iterator, "_in_order", True) and iterator._auto_collation
    return indices if is_known and iterator._dataset_kind == torch.utils.data._DatasetKind.Map else None


# Autograd

CUSTOM_BACKWARD_CODES = [f.__code__ for name, f in vars(BackwardCFunction).items() if name in ("apply", "apply_boxed")]
MODULE_CALL_CODE = nn.Module._call_impl.__code__
ENGINE_CODE = torch.autograd.graph._engine_run_backward.__code__


def running_node() -> Node | None:
    """The autograd node that this thread is running."""
    node: Node | None = torch._C._current_autograd_node()
    return node


def node_number(node: Node) -> int:
    """A node's place in the order in which its thread made nodes."""
    return node._sequence_nr()


def next_node_number() -> int:
    """The number that this thread's next node will get. An operator's own node is made before it is dispatched."""
    return torch._C._autograd._get_sequence_nr()


def saved_input(node: Node) -> Tensor | None:
    """The first argument of a node's forward call, if the node kept it and reading it has no side effect."""
    saved = getattr(node, "_raw_saved_self", None)
    if saved is None or getattr(saved, "unpack_hook", None) is not None:
        return None
    with contextlib.suppress(Exception):  # torch 2.6 does not show the hook, which may refuse a second reading
        return cast(Tensor, node._saved_self)  # type: ignore[attr-defined]
    return None


def saved(node: Node, name: str) -> Any:
    """What a node kept under `name` for the backward pass; None where reading it would have a side effect, or fail."""
    if getattr(getattr(node, f"_raw_saved_{name}", None), "unpack_hook", None) is not None:
        return None
    try:
        return getattr(node, f"_saved_{name}", None)
    except RuntimeError:  # it has been freed, or written to
        return None


redispatch: Callable[..., Any] | None = getattr(torch.overrides, "redispatch_function", None)
"""Runs a torch function past its own check for a function mode. Older releases cannot."""


def uncompiled(function: F, *, callees: bool = True) -> F:
    """Keep `torch.compile` out of `function`, and its `callees`. Unlike `compiler.disable`, it costs nothing a call."""
    frames = torch._C._dynamo.eval_frame
    if hasattr(frames, "set_code_exec_strategy"):
        skip, default = frames._FrameAction.SKIP, frames._FrameAction.DEFAULT
        frames.set_code_exec_strategy(function.__code__, frames._FrameExecStrategy(skip, skip if callees else default))
        return function

    @functools.wraps(function)
    def with_compiler_off(*args: Any, **kwargs: Any) -> Any:  # torch 2.6 can skip a frame, but not its callees
        if torch.compiler.is_compiling():  # not `leave_graph`, whose own frame would be compiled
            torch._dynamo.graph_break()
        callback = frames.set_eval_frame(None)
        try:
            return function(*args, **kwargs)
        finally:
            frames.set_eval_frame(callback)

    chosen: Any = with_compiler_off if callees else function
    frames.skip_code(chosen.__code__)  # type: ignore[attr-defined]
    return cast(F, chosen)


def caller() -> FrameType:
    """In an `uncompiled` function, the frame that has called it."""
    frame = sys._getframe(2)
    return sys._getframe(3) if frame.f_code.co_filename == __file__ else frame


def passing_through(function: F) -> F:
    """Keep `torch.compile` out of `function` alone, and not of what it calls."""
    return uncompiled(function, callees=False)


def leave_graph() -> None:
    """Where `torch.compile` has traced into one of our functions, make it give up on that function at once."""
    if torch.compiler.is_compiling():
        torch._dynamo.graph_break()


def is_compile_wrapper(code: CodeType) -> bool:
    """Whether `code` is that of the function that `torch.compile` returns."""
    return code.co_qualname.startswith("_TorchDynamoContext.__call__.<locals>.")


# Optimizers, mixed precision and sharding


CLIP_FUNCTIONS = ("clip_grad_norm_", "clip_grad_value_", nn.utils.clip_grads_with_norm_.__name__)
"""The names in their frames. Each has the locals `parameters`, `grads`, and `max_norm` or `clip_value`."""


def step_pre_hooks(optimizer: torch.optim.Optimizer) -> dict[Any, Any]:
    """The table behind `register_step_pre_hook`, whose handles cost too much to make and remove at each step."""
    return optimizer._optimizer_step_pre_hooks


def scaler_state(scaler: torch.amp.GradScaler) -> dict[str, Any]:
    """All that a scaler knows, in the middle of a step too. Unlike `state_dict`, it does not wait for the device."""
    return _copied_scaler_state(vars(scaler))


def set_scaler_state(scaler: torch.amp.GradScaler, state: dict[str, Any]) -> None:
    vars(scaler).update(_copied_scaler_state(state))


def _copied_scaler_state(state: dict[str, Any]) -> dict[str, Any]:
    copied = {name: value.clone() if isinstance(value, Tensor) else value for name, value in state.items()}
    stages = copied["_per_optimizer_states"] = state["_per_optimizer_states"].copy()
    stages.update({optimizer: dict(stage) for optimizer, stage in stages.items()})
    return copied


def scale_in(state: dict[str, Any]) -> Tensor | float:
    """The scale in a `scaler_state`, or in a scaler's own attributes."""
    scale: Tensor | float = state["_init_scale"] if state["_scale"] is None else state["_scale"]
    return scale


def after_backward(callback: Callable[[], None]) -> None:
    """From a hook inside a backward pass: call `callback` when that pass has ended."""
    torch.autograd.Variable._execution_engine.queue_callback(callback)


def is_joining(ddp: nn.parallel.DistributedDataParallel) -> bool:
    """Whether the model has been in `DDP.join`, under which a rank may leave the loop before the others."""
    return bool(ddp._join_config.enable)


@contextlib.contextmanager
def without_sync(ddp: nn.parallel.DistributedDataParallel) -> Iterator[None]:
    """A block in which DDP sends neither gradients nor buffers, and tells no joined rank of it."""
    quiet = {"require_backward_grad_sync": False, "require_forward_param_sync": False}
    changes = quiet | {"_join_config": ddp._join_config._replace(enable=False)}
    before = {name: vars(ddp)[name] for name in changes}
    vars(ddp).update(changes)
    try:
        yield
    finally:
        vars(ddp).update(before)


def _sharded(modules: Iterable[nn.Module]) -> list[Any]:
    fsdp = sys.modules.get("torch.distributed.fsdp")
    return [module for module in modules if isinstance(module, fsdp.FSDPModule)] if fsdp else []


def fsdp_parameters(modules: Iterable[nn.Module]) -> list[Any]:
    """FSDP2's records of the parameters that `modules` shard."""
    return [p for m in _sharded(modules) for group in _fsdp_groups(m._get_fsdp_state()) for p in group.fsdp_params]


def _fsdp_groups(state: Any) -> list[Any]:
    groups = state._fsdp_param_groups if hasattr(state, "_fsdp_param_groups") else [state._fsdp_param_group]
    return [group for group in groups if group is not None]


def recover_fsdp(modules: Iterable[nn.Module]) -> None:
    """Make FSDP2 ready for a new step, after one that raised."""
    for module in _sharded(modules):
        if (state := module._get_fsdp_state())._is_root:
            getattr(module, "reset_iter_state", functools.partial(_reset_older_fsdp, state))()


def _reset_older_fsdp(root: Any) -> None:
    """For a torch whose FSDP2 cannot recover by itself."""
    idle, shared = type(root._training_state).IDLE, root._state_ctx
    for state in shared.all_states:
        state._training_state = idle
        state._modules_to_run_forward.clear()
        for group in _fsdp_groups(state):
            group._training_state, group._partial_reduce_output = idle, None
            group.finalize_backward()  # it waits for what is in flight
            group._to_sharded()
    root._comm_ctx.post_forward_order.clear()
    shared.iter_forward_root, shared.post_backward_final_callback_queued = None, False


def sharded_parameter(record: Any) -> tuple[Tensor | None, Tensor]:
    """A parameter as FSDP2 gathers it, into memory that it frees again, and as it keeps it."""
    return getattr(record, "_unsharded_param", None), record.sharded_param


def gathered_tensors(record: Any) -> list[Tensor]:
    """The memory into which FSDP2 gathers a parameter."""
    return list(record.all_gather_outputs)


def unreduced_gradients(record: Any) -> tuple[Tensor | None, Tensor | None]:
    """The gradients that FSDP2 holds for one parameter while it accumulates without reducing them."""
    return record.unsharded_accumulated_grad, getattr(getattr(record, "_unsharded_param", None), "grad", None)


def set_unreduced_gradients(record: Any, accumulated: Tensor | None, unsharded: Tensor | None) -> None:
    record.unsharded_accumulated_grad = accumulated
    if hasattr(record, "_unsharded_param"):
        record._unsharded_param.grad = unsharded
