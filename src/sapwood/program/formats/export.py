"""What `torch.export` and FX make: a graph for each block, with the bodies of `cond` and `while_loop` inside."""

import inspect
import operator as python_operator
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, fx, nn

from sapwood import _torch
from sapwood.program.formats.common import begin_block, source_line
from sapwood.program.inputs import parameter_names
from sapwood.program.record import UNTYPED, Block, Operator, Record, Role, Slots, Variable, attribute, described

_ROLES: dict[str, Role] = {"PARAMETER": "parameter", "BUFFER": "buffer", "CONSTANT_TENSOR": "constant"}


def from_torch(program: object) -> Record:
    blocks: list[Block] = []
    if isinstance(program, torch.export.ExportedProgram):
        lifted = {
            spec.arg.name: (spec.target, _ROLES[spec.kind.name])
            for spec in program.graph_signature.input_specs
            if spec.target and spec.kind.name in _ROLES
        }
        _Graph(program.graph_module, blocks, -1).read(lifted)
        return Record(tuple(blocks), "export")
    if isinstance(program, nn.Module) and isinstance(getattr(program, "graph", None), fx.Graph):
        _Graph(program, blocks, -1).read({})
        return Record(tuple(blocks), "fx")
    raise TypeError(
        f"expected a torch.export.ExportedProgram or a torch.fx.GraphModule, found a {type(program).__name__}; "
        "export it first, or use sapwood.trace"
    )


class _Graph:
    """Reads one graph into a new block at the end of `blocks`."""

    def __init__(self, module: Any, blocks: list[Block], parent: int, around: str = "") -> None:
        self.module, self.blocks, self.parent, self.around = module, blocks, parent, around
        self.index = begin_block(blocks, parent)
        self.names: dict[fx.Node, str] = {}
        self.bodies: dict[fx.Node, nn.Module] = {}
        self.variables: dict[str, Variable] = {}
        self.reserved = {name for name, _ in (*module.named_parameters(), *module.named_buffers())}

    def read(self, lifted: Mapping[str, tuple[str, Role]]) -> int:
        """`lifted` gives the own name and the role of each placeholder that stands for a weight."""
        self.reserved |= {name for name, _ in lifted.values()}
        operators, results = [], []
        for node in self.module.graph.nodes:
            if node.name in lifted:
                self.names[node] = self._declare(*lifted[node.name], node.meta.get("val"))
            elif node.op == "get_attr":
                self._attribute(node)
            elif node.op == "output":
                results = self._used(node.args)
            elif node.op == "placeholder":
                self._result(node, "input")
            else:
                operators.append(self._operator(node))
        parts = tuple(self.variables.values()), tuple(operators), tuple(results)
        self.blocks[self.index] = Block(self.index, self.parent, *parts)
        return self.index

    def _attribute(self, node: fx.Node) -> None:
        value = python_operator.attrgetter(str(node.target))(self.module)
        if isinstance(getattr(value, "graph", None), fx.Graph):
            self.bodies[node] = value
        else:
            self.names[node] = self._weight(str(node.target), value)

    def _weight(self, name: str, value: object) -> str:
        role: Role = (
            "parameter" if isinstance(value, nn.Parameter) else "buffer" if name in self.reserved else "constant"
        )
        return self._declare(name, role, value)

    def _result(self, node: fx.Node, role: Role | None = None) -> str:
        name = node.name
        while name in self.reserved:
            name += "_"
        example = next((node.meta[key] for key in ("val", "example_value", "tensor_meta") if key in node.meta), None)
        self.names[node] = self._declare(name, role, example)
        return name

    def _declare(self, name: str, role: Role | None, value: Any) -> str:
        if isinstance(value, Tensor):
            variable = replace(described(value), name=name)
        elif hasattr(value, "dtype") and hasattr(value, "shape"):  # what FX's shape propagation leaves
            variable = Variable(name, "dense", attribute(value.dtype), tuple(value.shape))
        elif isinstance(value, int | float | torch.SymInt | torch.SymFloat | torch.SymBool):
            variable = Variable(name, "scalar", type(value).__name__.removeprefix("Sym").lower())
        else:
            variable = Variable(name, "tuple" if isinstance(value, list | tuple) else UNTYPED)
        self.variables[name] = replace(variable, role=role, persistable=role in ("parameter", "buffer"))
        return name

    def _operator(self, node: fx.Node) -> Operator:
        module = _module(node) or self.around
        inputs: Slots = {}
        attributes: dict[str, Any] = {}
        bodies: list[int] = []
        type_, slots = self._callee(node)
        positional = [(slots[i] if i < len(slots) else str(i), value) for i, value in enumerate(node.args)]
        for slot, value in (*positional, *node.kwargs.items()):
            if isinstance(value, fx.Node) and value in self.bodies:
                bodies.append(_Graph(self.bodies[value], self.blocks, self.index, module).read({}))
                attributes[slot] = bodies[-1]
            elif used := self._used(value):
                inputs[slot] = tuple(used)
                if not isinstance(value, fx.Node) and not (isinstance(value, list | tuple) and len(value) == len(used)):
                    attributes[slot] = attribute(value)  # variables among plain values, as in [batch, -1]
            elif value is not None:
                attributes[slot] = attribute(value)
        if node.op == "call_module":
            module, called = str(node.target), self.module.get_submodule(node.target)
            for own, weight in (*called.named_parameters(), *called.named_buffers()):
                inputs[own] = (self._weight(f"{module}.{own}", weight),)
        file, line = source_line(node.meta.get("stack_trace"))
        returns_nothing = node.meta.get("val", True) is None and not node.users
        outputs: Slots = {} if returns_nothing else {"result": (self._result(node),)}
        return Operator(type_, inputs, outputs, attributes, module=module, file=file, line=line, blocks=tuple(bodies))

    def _callee(self, node: fx.Node) -> tuple[str, tuple[str, ...]]:
        """The operator's type, and the names of its positional arguments where it has any."""
        target = node.target
        if isinstance(target, _torch.Operator):
            return str(target), _torch.schema(target).arguments
        if node.op == "call_method":
            return str(target), ("self",)
        if node.op == "call_module":
            called = self.module.get_submodule(target)
            return type(called).__name__, parameter_names(called)
        name = getattr(target, "__name__", str(target))
        return name, parameter_names(target if inspect.isroutine(target) else target.__call__)  # type: ignore[operator]

    def _used(self, value: Any) -> list[str]:
        nodes: list[fx.Node] = []
        fx.node.map_arg(value, nodes.append)
        return [self.names.get(node, node.name) for node in nodes]


def _module(node: fx.Node) -> str:
    """The innermost module around a node. Torch gives a made-up one to the nodes that it adds itself."""
    paths = ["", *(str(path) for path, _ in node.meta.get("nn_module_stack", {}).values())]
    return "" if paths[-1].startswith("_empty_nn_module_stack") else paths[-1].removeprefix("L['self']").lstrip(".")
