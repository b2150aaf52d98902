"""The numbers by which file formats name their data types."""

from sapwood.program.record import UNKNOWN

PADDLE = {
    **dict(enumerate(["bool", "int16", "int32", "int64", "float16", "float32", "float64"])),
    **dict(enumerate(["size_t", "uint8", "int8", "bfloat16", "complex64", "complex128"], 19)),
    29: "pstring",
    **dict(enumerate(["float8_e4m3fn", "float8_e5m2"], 32)),
    **dict(enumerate(["uint16", "uint32", "uint64"], 36)),
}

_ONNX_NAMES = """
    float32 uint8 int8 uint16 int16 int32 int64 string bool float16 float64 uint32 uint64 complex64 complex128 bfloat16
    float8_e4m3fn float8_e4m3fnuz float8_e5m2 float8_e5m2fnuz uint4 int4 float4_e2m1 float8_e8m0 uint2 int2
    float6_e2m3 float6_e3m2
"""
ONNX = dict(enumerate(_ONNX_NAMES.split(), 1))


def spelled(source: str, attribute: str, value: object) -> object:
    """The name of the dtype, if this attribute holds one as a number; else the value.

    >>> spelled("paddle", "out_dtype", 5), spelled("onnx", "to", 7), spelled("onnx", "axis", 7)
    ('float32', 'int64', 7)
    """
    if type(value) is not int or value < 0:  # Paddle writes -1 for "as the input"
        return value
    if source == "paddle" and attribute.endswith("dtype"):
        return PADDLE.get(value, UNKNOWN)
    if source == "onnx" and value and attribute in ("to", "dtype", "output_dtype", "output_datatype"):
        return ONNX.get(value, UNKNOWN)
    return value
