"""A program as pseudo-code."""

import re
import struct
from collections.abc import Iterator, Sequence

from sapwood._text import counted, printable
from sapwood.program import dtypes
from sapwood.program.record import UNKNOWN, Block, Operator, Record, Variable
from sapwood.program.render.view import View

_MAX_NAME, _MAX_TEXT, _MAX_ITEMS, _MAX_LIST_TEXT = 200, 60, 8, 120
_MAX_NAME_COLUMN, _COMMENT_COLUMN = 48, 72

# Bookkeeping of Paddle's, of which the useful part is already in an operator's phase, module and line.
_HIDDEN = {"op_callstack", "op_device", "op_namescope", "op_role", "op_role_var", "struct_name", "with_quant_attr"}

# The operators that make a constant, and the attributes that may hold its value.
_CONSTANTS = {
    "Constant": ("value", "value_float", "value_floats", "value_int", "value_ints", "value_string", "value_strings"),
    "assign_value": ("values", "fp32_values", "fp64_values", "int32_values", "int64_values", "bool_values"),
    "aten.full.default": ("fill_value",),
    "aten.scalar_tensor.default": ("s",),
    "fill_constant": ("value",),
    "pd_op.full": ("value",),
    "pd_op.full_int_array": ("value",),
}
_FILLED_WITH = {"aten.ones.default": 1, "aten.zeros.default": 0}


def listing(program: Record, view: View) -> str:
    variables = view.variables(program)
    blocks = (_block(block, variables[block.index], program.source, view) for block in view.blocks(program))
    return "\n\n".join(map("\n".join, blocks))


def _block(block: Block, variables: list[Variable], source: str, view: View) -> Iterator[str]:
    yield f"block {block.index} (parent {block.parent})"
    names = [printable(variable.name, _MAX_NAME) for variable in variables]
    width = max((len(name) for name in names if len(name) <= _MAX_NAME_COLUMN), default=0)
    for name, variable in zip(names, variables, strict=True):
        yield f"  var {name:{width}} : {declaration(variable)}"

    operators = list(filter(view.shows, block.operators))
    if variables and operators:
        yield ""
    declared = {variable.name: variable for variable in block.variables}
    phase = "forward"
    for operator in operators:
        if operator.phase != phase:
            phase = operator.phase
            yield f"\n  # {phase}"
        text = statement(operator, source, declared.get(operator.writes[0]) if operator.writes else None)
        notes = ", ".join(filter(None, ["target" * operator.is_target, place(operator)]))
        yield f"  {text:{_COMMENT_COLUMN}}  # {notes}" if notes else f"  {text}"
    gradients = {name for name, variable in declared.items() if variable.role == "gradient"}
    if results := [name for name in block.results if view.backward or name not in gradients]:
        yield f"  return {_names(results)}"
    if hidden := len(block.operators) - len(operators):
        yield f"  # not shown: {counted(hidden, 'operator')} after the forward pass"


def declaration(variable: Variable) -> str:
    """Everything about a variable but its name.

    >>> declaration(Variable("w", dtype="float32", shape=(-1, 4), lod_level=1, persistable=True, role="parameter"))
    'dense float32[-1, 4], lod_level=1, persistable parameter'
    """
    parts = [
        f"{printable(variable.kind, _MAX_TEXT)} {tensor_type(variable)}".rstrip(),
        f"lod_level={variable.lod_level}" if variable.lod_level else "",
        f"{'persistable' * variable.persistable} {variable.role or ''}".strip(),
    ]
    return ", ".join(filter(None, parts))


def tensor_type(variable: Variable) -> str:
    """Dtype and shape, as far as they are known."""
    if variable.shape is None:
        return printable(variable.dtype or "", _MAX_TEXT)
    return printable(f"{variable.dtype or UNKNOWN}[{', '.join(map(str, variable.shape))}]", _MAX_LIST_TEXT)


def place(operator: Operator) -> str:
    """The operator's module and line."""
    return printable(", ".join(filter(None, [operator.module, file_and_line(operator.file, operator.line)])), _MAX_NAME)


def file_and_line(file: str | None, line: int | None) -> str:
    """As `model.py:12`, whichever system the path is from."""
    name = re.split(r"[/\\]", file)[-1] if file else ""
    return f"{name}:{line}" if name and line is not None else name


def statement(operator: Operator, source: str, result: Variable | None = None) -> str:
    """`outputs = op(slot=input, ...) [attributes]`. `result` is the first output, which gives a constant its shape.

    >>> statement(Operator("concat", {"X": ("a", "b")}, {"Out": ("c",)}, {"axis": 1}), "paddle")
    'c = concat(X=[a, b]) [axis=1]'
    """
    attributes = {
        name: dtypes.spelled(source, name, value) for name, value in operator.attributes.items() if name not in _HIDDEN
    }
    if (value := _constant(operator)) is not None:
        call = _value(value)
        shape = result.shape if result and result.shape is not None else attributes.get("shape")
        attributes = {"shape": shape, "dtype": (result and result.dtype) or attributes.get("dtype")}
        attributes = {name: value for name, value in attributes.items() if value is not None}
    else:
        arguments = ", ".join(_argument(slot, names) for slot, names in operator.inputs.items() if names)
        call = f"{printable(operator.type, _MAX_NAME)}({arguments})"
    text = f"{_names(outputs)} = {call}" if (outputs := operator.writes) else call
    if attributes:
        text += f" [{', '.join(f'{printable(name, _MAX_TEXT)}={_value(value)}' for name, value in attributes.items())}]"
    return text + "".join(f" {{block {index}}}" for index in operator.blocks)


def _constant(operator: Operator) -> object:
    """The value that the operator writes, if it does nothing else; or None."""
    if (operator.type not in _CONSTANTS and operator.type not in _FILLED_WITH) or operator.reads:
        return None
    values = [operator.attributes[name] for name in _CONSTANTS.get(operator.type, ()) if name in operator.attributes]
    # Old files hold a list for each dtype, all empty but one.
    return min(values, key=lambda value: value == [], default=_FILLED_WITH.get(operator.type))


def _argument(slot: str, names: Sequence[str]) -> str:
    value = _names(names) if len(names) == 1 else f"[{_names(names)}]"
    return value if slot.isdecimal() else f"{printable(slot, _MAX_TEXT)}={value}"


def _names(names: Sequence[str]) -> str:
    return ", ".join([printable(name, _MAX_NAME) for name in names])


def _value(value: object) -> str:
    if isinstance(value, list | tuple):
        items = printable(", ".join(map(_value, value[:_MAX_ITEMS])), _MAX_LIST_TEXT)
        return f"[{items}, ... {len(value) - _MAX_ITEMS:,} more]" if len(value) > _MAX_ITEMS else f"[{items}]"
    if isinstance(value, str):
        text = printable(value, _MAX_TEXT)
        return text if re.fullmatch(r"[^\W\d][\w.:]*|<.*>", text) else f'"{text}"'
    if isinstance(value, float):
        return _short_float(value)
    return printable(str(value), _MAX_TEXT)


def _short_float(value: float) -> str:
    """A float32 as its author wrote it.

    >>> _short_float(9.999999747378752e-06), _short_float(0.123456789012)
    ('1e-05', '0.123456789012')
    """
    short = float(f"{value:.7g}")
    return repr(short if abs(short) < 3e38 and struct.unpack("f", struct.pack("f", short))[0] == value else value)
