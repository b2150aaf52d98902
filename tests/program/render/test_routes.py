from sapwood.program.render.routes import route_through
from tests.program.helpers import traced_training


def test_a_route_is_carried_through_views_to_a_gradient():
    program = traced_training(1)
    types = [operator.type for operator in program.blocks[0].operators]
    route = route_through(program, [types.index("aten.tanh_backward.default"), types.index("aten.mm.default")])
    assert [types[position].split(".")[1] for position in sorted(route.operators)] == [
        "tanh_backward",
        "t",
        "mm",
        "t",
        "t",
    ]
    assert route.variables == {"0.0.weight.grad"}
