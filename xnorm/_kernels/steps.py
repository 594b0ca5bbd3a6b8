"""The steps of the row pipeline before quantisation, each on one chunk, in fp32."""

import triton
import triton.language as tl

from xnorm._kernels.arithmetic import LOG2_E, average, normal_cdf, rounded, sigmoid, widen
from xnorm._kernels.tile import Lanes, load, load_vector, read_vector

NORMAL_PEAK = tl.constexpr(0.3989422804014327)  # 1 / sqrt(2π)
# The tanh form of GELU is z * sigmoid(LINEAR * z + CUBIC * z³).
LINEAR = tl.constexpr(1.5957691216057308)
CUBIC = tl.constexpr(1.5957691216057308 * 0.044715)


@triton.jit
def activate(gate, op: tl.constexpr, tiling: tl.constexpr, again: tl.constexpr = False):
    """The activation of a gate in its own dtype, and the activation's slope."""
    z = widen(gate, tiling, again)
    if op.activation == "sigmoid":
        value = sigmoid(z, tiling)
        slope = value * (1.0 - value)
    elif op.activation == "silu":
        step = sigmoid(z, tiling)
        value = z * step
        slope = tl.fma(value, 1.0 - step, step)
    elif op.activation == "gelu":
        bell = tl.exp2(z * z * (-0.5 * LOG2_E))
        step = normal_cdf(z, bell, tiling)
        value = z * step
        slope = tl.fma(z * NORMAL_PEAK, bell, step)
    else:
        square = z * z
        step = sigmoid(z * (square * CUBIC + LINEAR), tiling)
        value = z * step
        slope = tl.fma(value * (1.0 - step), square * (3.0 * CUBIC) + LINEAR, step)
    if op.norm is None:  # a GLU gives what two separate ops would
        value = widen(value.to(gate.dtype), tiling)
    return value, slope


@triton.jit
def add(x, x_bias, residual, at: Lanes, op: tl.constexpr, tiling: tl.constexpr, evict: tl.constexpr = None):
    """`x + x_bias + residual`, rounded as `residual_out` is."""
    h = load(x, at, tiling, evict)
    if x_bias is not None:
        h += load_vector(x_bias, at, tiling.width, tiling)
    if residual is not None:
        h += load(residual, at, tiling, evict)
    return rounded(h, op.residual_dtype, tiling)


@triton.jit
def gate_first(h, gate, op: tl.constexpr, tiling: tl.constexpr):
    if op.gate_first:
        h *= activate(gate, op, tiling)[0]
    return h


@triton.jit
def gate_last(y, gate, op: tl.constexpr, tiling: tl.constexpr):
    if op.gate_last:
        y *= activate(gate, op, tiling)[0]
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
def offset(weight, op: tl.constexpr):
    if op.weight_offset != 0.0:
        weight += tl.full((), op.weight_offset, tl.float32)
    return weight


@triton.jit
def read_affine(weight, bias, at: Lanes, tiling: tl.constexpr, evict: tl.constexpr = None):
    """A chunk of the weight and of the bias, in their own dtypes."""
    w = read_vector(weight, at, tiling.weight_length, tiling, evict)
    return w, read_vector(bias, at, tiling.bias_length, tiling, evict)


@triton.jit
def scale_and_shift(y, affine, weight, bias, op: tl.constexpr, tiling: tl.constexpr):
    """`y * (weight + weight_offset) + bias`, given their chunks in `affine`."""
    w, b = offset(widen(affine[0], tiling), op), widen(affine[1], tiling)
    if weight is not None:
        y = y * w if bias is None else tl.fma(y, w, b)
    elif bias is not None:
        y += b
    return y
