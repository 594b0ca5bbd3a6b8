"""The element types, by name."""

FLOATS = ("float32", "float16", "bfloat16", "float64")
QUANT_MAX = {"int8": 127.0, "float8_e4m3fn": 448.0, "float8_e5m2": 57344.0, "float8_e4m3fnuz": 240.0}
BLOCK_FORMATS = {"mxfp8": 32, "mxfp4": 32, "nvfp4": 16}  # and the columns that share a scale
ITEMSIZE = {
    "float64": 8,
    "int64": 8,
    "float32": 4,
    "int32": 4,
    "float16": 2,
    "bfloat16": 2,
    **dict.fromkeys((*QUANT_MAX, "uint8", "float8_e8m0fnu"), 1),
}
INTEGERS = ("int32", "int64")
AS_BYTES = {"float8_e8m0fnu": "uint8"}  # Triton has no such type, so the kernels see the bits

# A Python number may stand for an array of one element. These are its dtypes, here and in a kernel.
NUMBER, INTEGER = "number", "integer"
NUMBERS = {NUMBER: "float32", INTEGER: "int32"}


def number_dtype(value: object) -> str | None:
    """None for anything but a Python number."""
    return NUMBER if isinstance(value, float) else INTEGER if isinstance(value, int) else None


def promote(a: str, b: str) -> str:
    return a if a == b else "float64" if "float64" in (a, b) else "float32"
