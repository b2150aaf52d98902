import pytest

from sapwood.program.inputs import named_inputs


@pytest.mark.parametrize(
    ("args", "kwargs", "parameters", "in_finding", "in_program"),
    [
        ((1,), {}, ["x"], ["0"], ["x"]),
        ((1,), {}, [], ["0"], ["input"]),
        (({"ids": 1},), {}, ["batch"], ["ids"], ["ids"]),
        (([1, 2],), {}, ["batch"], ["0", "1"], ["batch.0", "batch.1"]),
        ((), {"batch": {"ids": 1}}, ["batch"], ["ids"], ["batch.ids"]),
        (({"ids": 1}, 2), {"z": 3, "a": 4}, ["batch"], ["0.ids", "1", "z", "a"], ["batch.ids", "args.1", "z", "a"]),
    ],
)
def test_the_names_of_inputs(args, kwargs, parameters, in_finding, in_program):
    assert [each.name for each in named_inputs((args, kwargs))] == in_finding
    assert [each.name for each in named_inputs((args, kwargs), parameters)] == in_program
