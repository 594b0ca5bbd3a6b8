"""The steps of the row pipeline before quantisation, each on one chunk, in fp32."""

import triton
import triton.language as tl

from xnorm._kernels.tile import Lanes, load, load_vector

LOG2_E = tl.constexpr(1.4426950408889634)
SQRT_HALF = tl.constexpr(0.7071067811865476)
NORMAL_PEAK = tl.constexpr(0.3989422804014327)  # 1 / sqrt(2π)
# The tanh form of GELU is z * sigmoid(LINEAR * z + CUBIC * z³).
LINEAR = tl.constexpr(1.5957691216057308)
CUBIC = tl.constexpr(1.5957691216057308 * 0.044715)


@triton.jit
def rounded(values, dtype: tl.constexpr):
    """Round to the named dtype, and stay in fp32."""
    if dtype == "bfloat16":
        values = values.to(tl.bfloat16).to(tl.float32)
    elif dtype == "float16":
        values = values.to(tl.float16).to(tl.float32)
    return values


@triton.jit
def average(total, count: tl.constexpr):
    """`total / count`, correctly rounded: with Triton's `/`, a constant row would not centre to zero."""
    if count & (count - 1) == 0:
        mean = total * (1.0 / count)
    else:
        mean = tl.div_rn(total, tl.full(total.shape, count, tl.float32))
    return mean


@triton.jit
def sigmoid(z):
    return 1.0 / (1.0 + tl.exp2(z * -LOG2_E))


@triton.jit
def activate(gate, op: tl.constexpr):
    """The activation of a gate in its own dtype, and the activation's slope."""
    z = gate.to(tl.float32)
    if op.activation == "sigmoid":
        value = sigmoid(z)
        slope = value * (1.0 - value)
    elif op.activation == "silu":
        step = sigmoid(z)
        value = z * step
        slope = tl.fma(value, 1.0 - step, step)
    elif op.activation == "gelu":
        step = 0.5 + 0.5 * tl.erf(z * SQRT_HALF)
        value = z * step
        slope = tl.fma(z * NORMAL_PEAK, tl.exp2(z * z * (-0.5 * LOG2_E)), step)
    else:
        square = z * z
        step = sigmoid(z * (square * CUBIC + LINEAR))
        value = z * step
        slope = tl.fma(value * (1.0 - step), square * (3.0 * CUBIC) + LINEAR, step)
    if op.norm is None:  # a GLU gives what two separate ops would
        value = value.to(gate.dtype).to(tl.float32)
    return value, slope


@triton.jit
def add(x, x_bias, residual, at: Lanes, op: tl.constexpr, tiling: tl.constexpr, evict: tl.constexpr = None):
    """`x + x_bias + residual`, rounded as `residual_out` is."""
    h = load(x, at, tiling, evict)
    if x_bias is not None:
        h += load_vector(x_bias, at, tiling.width, tiling)
    if residual is not None:
        h += load(residual, at, tiling, evict)
    return rounded(h, op.residual_dtype)


@triton.jit
def gate_first(h, gate, op: tl.constexpr):
    if op.gate_first:
        h *= activate(gate, op)[0]
    return h


@triton.jit
def gate_last(y, gate, op: tl.constexpr):
    if op.gate_last:
        y *= activate(gate, op)[0]
    return y


@triton.jit
def inverse_deviation(squares, size: tl.constexpr, op: tl.constexpr):
    return tl.rsqrt(average(squares, size) + tl.full((), op.eps, tl.float32))


@triton.jit
def normalise(h, mean, rstd, op: tl.constexpr):
    if op.centred:
        h -= mean
    return h * rstd


@triton.jit
def load_weight(weight, at: Lanes, op: tl.constexpr, tiling: tl.constexpr):
    """`weight + weight_offset`; ones if there is no weight."""
    values = load_vector(weight, at, tiling.weight_length, tiling)
    if weight is None:
        values += 1.0
    elif op.weight_offset != 0.0:
        values += tl.full((), op.weight_offset, tl.float32)
    return values


@triton.jit
def scale_and_shift(normal, weight, bias, at: Lanes, tiling: tl.constexpr):
    """`normal * weight + bias`, for a weight that is already loaded."""
    if bias is None:
        y = normal * weight
    else:
        y = tl.fma(normal, weight, load_vector(bias, at, tiling.bias_length, tiling))
    return y
