import pytest
import torch
from torch import fx, nn
from torch.fx.passes.shape_prop import ShapeProp

import sapwood as sw
from tests.program.helpers import variables


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.body = nn.Sequential(nn.Linear(4, 3), nn.BatchNorm1d(3))
        self.add = nn.Parameter(torch.ones(3))

    def forward(self, x):
        return torch.relu(self.body(x) + self.add).view(x.shape[0], -1)


class Branching(nn.Module):
    def forward(self, x):
        def looped(x):
            return torch.while_loop(lambda x: x.sum() < 9, lambda x: (x * 2,), (x,))[0]

        return torch.cond(x.sum() > 0, looped, lambda x: x.cos(), (x,))


def test_an_exported_program():
    model = Net().eval()
    exported = torch.export.export(model, (torch.ones(5, 4),), dynamic_shapes=({0: torch.export.Dim("batch")},))
    program = sw.Program.from_torch(exported)
    (block,) = program.blocks
    assert [op.type for op in block.operators] == [
        str(n.target) for n in exported.graph.nodes if n.op == "call_function"
    ]
    assert {variable.name for variable in block.variables if variable.persistable} == set(model.state_dict())
    linear = next(op for op in block.operators if op.type == "aten.linear.default")
    assert linear.inputs == {"input": ("x",), "weight": ("body.0.weight",), "bias": ("body.0.bias",)}
    assert (linear.module, linear.file, linear.line) == ("body.0", __file__, Net.forward.__code__.co_firstlineno + 1)
    assert {op.module for op in block.operators} == {"", "body.0", "body.1"}
    assert [type(size) for size in variables(program)["x"].shape] == [str, int]
    assert variables(program)["add"].role == "parameter"
    assert sw.Program.from_json(program.to_json()) == program


def test_the_bodies_of_cond_and_while_loop_are_blocks():
    program = sw.Program.from_torch(torch.export.export(Branching(), (torch.ones(2),)))
    assert [block.parent for block in program.blocks] == [-1, 0, 1, 1, 0]
    runners = [(op.type, op.blocks) for block in program.blocks for op in block.operators if op.blocks]
    assert runners == [("cond", (1, 4)), ("while_loop", (2, 3))]
    assert [op.type for op in program.blocks[4].operators] == ["aten.cos.default"]


def test_an_fx_module():
    model = Net()
    module = fx.symbolic_trace(model)
    ShapeProp(module).propagate(torch.ones(5, 4))
    program = sw.Program.from_torch(module)
    operators = program.blocks[0].operators
    assert [op.type for op in operators] == ["Linear", "BatchNorm1d", "add", "relu", "getattr", "getitem", "view"]
    assert (operators[0].module, operators[0].reads) == ("body.0", ["x", "body.0.weight", "body.0.bias"])
    assert {name for name, variable in variables(program).items() if variable.persistable} == set(model.state_dict())
    assert variables(program)[operators[-1].writes[0]].shape == (5, 3)


def test_a_plain_module_is_refused():
    with pytest.raises(TypeError, match=r"found a Net; export it first, or use sapwood\.trace"):
        sw.Program.from_torch(Net())
