"""The part of Paddle's ProgramDesc schema that Sapwood reads, declared to protobuf at run time.

Enums are declared as integers, so that a value newer than this table survives. Strings are declared as bytes,
because proto2 does not promise UTF-8.
"""

import functools
from typing import Any

# message: {field number: "type name"}, with * before a repeated type
_MESSAGES = {
    "Program": {1: "*Block blocks"},
    "Block": {1: "int32 idx", 2: "int32 parent_idx", 3: "*Var vars", 4: "*Op ops"},
    "Var": {
        1: "bytes name",
        2: "VarType type",
        3: "bool persistable",
        4: "bool need_check_feed",
        5: "bool is_parameter",
    },
    "VarType": {
        1: "int32 kind",
        2: "Tensor selected_rows",
        3: "Levelled dense",
        4: "Levelled tensor_array",
        8: "Tensor string",
        9: "Tensor strings",
        10: "Tensor vocab",
        11: "Tensor sparse_coo",
        12: "Tensor sparse_csr",
    },
    "Levelled": {1: "Tensor tensor", 2: "int32 lod_level"},
    "Tensor": {1: "int32 data_type", 2: "*int64 dims"},
    "Op": {1: "*Slot inputs", 2: "*Slot outputs", 3: "bytes type", 4: "*Attr attrs", 5: "bool is_target"},
    "Slot": {1: "bytes name", 2: "*bytes variables"},
    "Attr": {
        1: "bytes name",
        2: "int32 type",
        3: "int32 int",
        4: "float float",
        5: "bytes string",
        6: "*int32 ints",
        7: "*float floats",
        8: "*bytes strings",
        10: "bool boolean",
        11: "*bool booleans",
        12: "int32 block",
        13: "int64 long",
        14: "*int32 blocks",
        15: "*int64 longs",
        16: "*double float64s",
        17: "bytes var",
        18: "*bytes vars",
        19: "double float64",
        20: "Scalar scalar",
        21: "*Scalar scalars",
    },
    "Scalar": {1: "int32 kind", 2: "bool boolean", 3: "int64 long", 4: "double float64", 5: "Complex complex"},
    "Complex": {1: "double real", 2: "double imaginary"},
}

ATTRIBUTE_FIELDS = dict(enumerate(field.split()[1] for number, field in _MESSAGES["Attr"].items() if number > 2))
"""The field that holds an attribute's value, by its type. Paddle numbers the types in the order of these fields."""


@functools.cache
def program_message() -> Any:
    """The message class of a whole file."""
    from google.protobuf import descriptor_pb2, descriptor_pool, message_factory

    file = descriptor_pb2.FileDescriptorProto(name="paddle.proto", syntax="proto2")
    for message, fields in _MESSAGES.items():
        declared = file.message_type.add(name=message)
        for number, declaration in fields.items():
            kind, name = declaration.removeprefix("*").split()
            label = "LABEL_REPEATED" if declaration.startswith("*") else "LABEL_OPTIONAL"
            typed = (
                {"type": "TYPE_MESSAGE", "type_name": kind} if kind in _MESSAGES else {"type": f"TYPE_{kind.upper()}"}
            )
            declared.field.add(name=name, number=number, label=label, **typed)
    pool = descriptor_pool.DescriptorPool()  # a private pool, which cannot clash with an imported Paddle
    pool.Add(file)
    return message_factory.GetMessageClass(pool.FindMessageTypeByName("Program"))
