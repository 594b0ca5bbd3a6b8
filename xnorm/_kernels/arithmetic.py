"""Elementary operations, where Triton's own are too slow or too rough.

At the speed of memory there is time for only 20 to 70 instructions per element, so on NVIDIA GPUs the
commonest few are in PTX. Each has a portable form, which other GPUs and the interpreter run.
"""

import triton
import triton.language as tl

LOG2_E = tl.constexpr(1.4426950408889634)

# Two bf16 values in one register, to two fp32 values. Triton takes three instructions.
WIDEN = tl.constexpr("{ .reg .b32 t; mov.b32 t, $2; shl.b32 $0, t, 16; and.b32 $1, t, 0xffff0000; }")
# The same in other words, so that the assembler does not see a common subexpression.
WIDEN_AGAIN = tl.constexpr(
    "{ .reg .b32 t; mov.b32 t, $2; prmt.b32 $0, t, 0, 0x1044; prmt.b32 $1, t, 0, 0x3244; }"
)
WIDEN_HALF_AGAIN = tl.constexpr(
    "{ .reg .b32 t; .reg .f16 a, b; mov.b32 t, $2; prmt.b32 t, t, 0, 0x1032; mov.b32 {b, a}, t;"
    " cvt.f32.f16 $0, a; cvt.f32.f16 $1, b; }"
)
ROUND_PAIR = tl.constexpr(
    "{ .reg .b32 t; cvt.rn.bf16x2.f32 t, $3, $2; shl.b32 $0, t, 16; and.b32 $1, t, 0xffff0000; }"
)
# The portable form spends 8 more instructions on subnormals, which the `1 +` absorbs anyway.
LOGISTIC = tl.constexpr("ex2.approx.ftz.f32 $0, $1; add.rn.f32 $0, $0, 1.0; rcp.approx.ftz.f32 $0, $0;")
# For casts to four bits: see `eighth_of_size` and `signed_code`.
SIZE = tl.constexpr("{ .reg .f32 a; abs.f32 a, $1; mul.rn.sat.f32 $0, a, $2; }")
FINE_SIZE = tl.constexpr(
    "{ .reg .f32 a, b; abs.f32 a, $1; mul.rn.f32 b, a, $3; fma.rn.sat.f32 $0, a, $2, b; }"
)
SIGNED_CODE = tl.constexpr(
    "{ .reg .b32 c, s; mov.b32 c, $1; mov.b32 s, $2; shr.u32 s, s, 28; lop3.b32 $0, c, s, 7, 0xe4; }"
)
# Four values to a word of fp8. ptxas before 13.3 miscompiles a pair that is both packed into a word and taken
# apart (Triton's issue 11111), and here nothing else can use the pairs. But it sees through the word's low
# half, so take a byte out only by a shift that is not known until run time.
TO_WORD = (
    "{{ .reg .b16 low, high; cvt.rn.satfinite.{0}x2.f32 low, $2, $1; cvt.rn.satfinite.{0}x2.f32 high, $4, $3;"
    " mov.b32 $0, {{low, high}}; }}"
)
TO_E4M3, TO_E5M2 = tl.constexpr(TO_WORD.format("e4m3")), tl.constexpr(TO_WORD.format("e5m2"))


@triton.jit
def widen(values, tiling: tl.constexpr, again: tl.constexpr = False):
    """To fp32, unless they are integers. With `again`, what follows is worked out afresh, and not kept."""
    pairs: tl.constexpr = tiling.ptx and (tiling.vector > 1 or tiling.lean)
    if values.dtype.is_int():
        wide = values
    elif pairs and values.dtype == tl.bfloat16:
        code: tl.constexpr = WIDEN_AGAIN if again else WIDEN
        wide = tl.inline_asm_elementwise(code, "=r,=r,r", [values], tl.float32, not tiling.lean, 2)
    elif pairs and again and values.dtype == tl.float16:
        wide = tl.inline_asm_elementwise(WIDEN_HALF_AGAIN, "=f,=f,r", [values], tl.float32, False, 2)
    else:
        wide = values.to(tl.float32)
    return wide


@triton.jit
def rounded(values, dtype: tl.constexpr, tiling: tl.constexpr):
    """Round to the named dtype, and stay in fp32."""
    if dtype == "bfloat16" and tiling.sm >= 80:
        values = tl.inline_asm_elementwise(ROUND_PAIR, "=r,=r,f,f", [values], tl.float32, True, 2)
    elif dtype == "bfloat16":
        values = values.to(tl.bfloat16).to(tl.float32)
    elif dtype == "float16":
        values = values.to(tl.float16).to(tl.float32)
    return values


@triton.jit
def sigmoid(z, tiling: tl.constexpr, steepness: tl.constexpr = 1.0):
    """Of `steepness * z`."""
    power = z * (-LOG2_E * steepness)
    if tiling.ptx:
        value = tl.inline_asm_elementwise(LOGISTIC, "=f,f", [power], tl.float32, True, 1)
    else:
        value = 1.0 / (1.0 + tl.exp2(power))
    return value


@triton.jit
def invert(values, tiling: tl.constexpr, moderate: tl.constexpr = False):
    """`1 / values`, to an ulp. Assemblers differ in how they round Triton's `/`, so the kernels avoid it.

    It takes one instruction and not six if they are `moderate`: neither they nor the results are subnormal.
    """
    if tiling.ptx:
        code: tl.constexpr = "rcp.approx.ftz.f32 $0, $1;" if moderate else "rcp.approx.f32 $0, $1;"
        inverse = tl.inline_asm_elementwise(code, "=f,f", [values], tl.float32, True, 1)
    else:
        inverse = 1.0 / values
    return inverse


@triton.jit
def normal_cdf(z, bell, tiling: tl.constexpr):
    """Φ(z), given `bell = exp(-z² / 2)`. Unlike `1 + erf`, it keeps its digits in the tail, where fp8 has
    steps to show them. The polynomial is a minimax fit of `Φ(-|z|) / bell`, to 3.2e-8 for |z| < 14.5.
    """
    t = invert(tl.abs(z) * 0.35 + 1.0, tiling)
    ratio = t * -0.0291576628 + 0.144029364
    ratio = tl.fma(tl.fma(tl.fma(ratio, t, -0.255834907), t, 0.159314141), t, -0.0232080705)
    ratio = tl.fma(
        tl.fma(tl.fma(tl.fma(ratio, t, 0.105550565), t, 0.119821794), t, 0.139863446), t, 0.139621317
    )
    tail = ratio * t * bell
    return tl.where(z < 0.0, tail, 1.0 - tail)


@triton.jit
def divide(a, b, reciprocal):
    """`a / b` as a true division rounds it, ties too, in three instructions. Infinity becomes NaN."""
    estimate = a * reciprocal
    return tl.fma(tl.fma(estimate, -b, a), reciprocal, estimate)


@triton.jit
def average(total, count: tl.constexpr):
    """`total / count`. With Triton's approximate `/`, a constant row would not centre to zero."""
    mean = total * (1.0 / count)
    if count & (count - 1) != 0:
        exact = divide(total, tl.full((), count, tl.float32), tl.full((), 1.0 / count, tl.float32))
        mean = tl.where(exact == exact, exact, mean)
    return mean


@triton.jit
def larger(a, b):
    return tl.maximum(a, b, propagate_nan=tl.PropagateNan.ALL)


@triton.jit
def smaller(a, b):
    return tl.minimum(a, b, propagate_nan=tl.PropagateNan.ALL)


@triton.jit
def largest(values, axis: tl.constexpr):
    """The maximum along an axis. Unlike `tl.max`, it keeps a NaN."""
    return tl.reduce(values, axis, larger, keep_dims=True)


@triton.jit
def clip(values, low, high):
    return smaller(larger(values, low), high)


@triton.jit
def add_pairs(a, b, other_a, other_b):
    return a + other_a, b + other_b


@triton.jit
def sum_both(a, b):
    """Two sums over the columns, for the barriers of one."""
    return tl.reduce((a, b), 2, add_pairs, keep_dims=True)


@triton.jit
def add_chunks(chunks):
    """Add a tile's chunks lane by lane, so that threads exchange values once per tile."""
    total = chunks[0]
    for i in tl.static_range(1, len(chunks)):
        total += chunks[i]
    return total


@triton.jit
def row_total(values):
    return tl.sum(tl.sum(values, 2, keep_dims=True), 1, keep_dims=True)


@triton.jit
def size_of(values, tiling: tl.constexpr):
    """`tl.abs`, which costs nothing, unless its values come from PTX and the compiler takes them for bits."""
    if tiling.ptx:
        size = tl.inline_asm_elementwise("abs.f32 $0, $1;", "=f,f", [values], tl.float32, True, 1)
    else:
        size = tl.abs(values)
    return size


@triton.jit
def eighth_of_size(values, factor, rest, tiling: tl.constexpr):
    """`|values| * (factor + rest) / 8`, at most 1, and 0 for a NaN. In PTX those limits cost nothing."""
    if not tiling.ptx:
        size = tl.fma(tl.abs(values), factor, 0.0 if rest is None else tl.abs(values) * rest)
        eighth = tl.where(size == size, tl.minimum(size * 0.125, 1.0), 0.0)
    elif rest is None:
        eighth = tl.inline_asm_elementwise(SIZE, "=f,f,f", [values, factor * 0.125], tl.float32, True, 1)
    else:
        operands = [values, factor * 0.125, rest * 0.125]
        eighth = tl.inline_asm_elementwise(FINE_SIZE, "=f,f,f,f", operands, tl.float32, True, 1)
    return eighth


@triton.jit
def signed_code(code, values, tiling: tl.constexpr):
    """The low three bits of the float `code`, under the sign of `values`. The bits above those are zero."""
    if tiling.ptx:
        bits = tl.inline_asm_elementwise(SIGNED_CODE, "=r,f,f", [code, values], tl.int32, True, 1)
    else:
        bits = code.to(tl.int32, bitcast=True) & 7 | values.to(tl.int32, bitcast=True) >> 28 & 8
    return bits


@triton.jit
def pack(codes, axis: tl.constexpr):
    """Codes of four bits in pairs, along the first or last axis. The first of a pair takes the low bits."""
    if axis == 0:
        pairs = tl.reshape(codes, (codes.shape[0] // 2, 2, codes.shape[1], codes.shape[2]))
        packed = tl.sum(pairs << 4 * tl.arange(0, 2)[None, :, None, None], 1)
    else:
        low, high = tl.split(tl.reshape(codes, (codes.shape[0], codes.shape[1], codes.shape[2] // 2, 2)))
        packed = low + 16 * high
    return packed


@triton.jit
def words_of(values, dtype: tl.constexpr, tiling: tl.constexpr):
    """Cast a tile to a dtype of one byte, and pack each four rows into 32 bits, the first in the lowest."""
    fours = tl.reshape(values, (values.shape[0] // 4, 2, 2, 1, values.shape[2]))
    even, odd = tl.split(tl.permute(fours, (0, 3, 4, 1, 2)))
    first, third = tl.split(even)
    second, fourth = tl.split(odd)
    rows = first, second, third, fourth
    if tiling.ptx and values.dtype == tl.float32:
        code: tl.constexpr = TO_E4M3 if dtype == tl.float8e4nv else TO_E5M2
        words = tl.inline_asm_elementwise(code, "=r,f,f,f,f", rows, tl.uint32, False, 1)
    else:
        words = tl.zeros(first.shape, tl.uint32)
        for i in tl.static_range(4):
            words |= rows[i].to(dtype).to(tl.uint8, bitcast=True).to(tl.uint32) << 8 * i
    return words
