"""The public functions, once for both frontends. Each checks its options, and returns its steps.

A builder sees the shape and dtype of each array, and not the array. A frontend makes a function of it, with
the same name, docstring and arguments, and adds `backend`.
"""

from __future__ import annotations

from collections.abc import Sequence
from numbers import Real
from typing import Any

from xnorm import _quant, _values
from xnorm._dtypes import BLOCK_FORMATS, FLOATS, INTEGERS, promote
from xnorm._options import Dropout, Rope, Routing
from xnorm._program import Step
from xnorm._program.checks import Facts as Array
from xnorm._program.checks import width_of
from xnorm._quant import Quant
from xnorm._request import shares
from xnorm._steps.activate import Activate
from xnorm._steps.activations import ACTIVATIONS
from xnorm._steps.add_bias import AddBias
from xnorm._steps.add_residual import AddResidual
from xnorm._steps.affine import Affine
from xnorm._steps.block_scale import MicroScale, TwoLevelScale
from xnorm._steps.clamp import Clamp
from xnorm._steps.drop import Drop
from xnorm._steps.dynamic_scale import DynamicScale
from xnorm._steps.experts import Dispatch, combining
from xnorm._steps.gate import Gate
from xnorm._steps.glu import Glu
from xnorm._steps.modulate import Modulate
from xnorm._steps.normalise import Normalise
from xnorm._steps.read import Read
from xnorm._steps.rotate import Rotate
from xnorm._steps.round import Round
from xnorm._steps.route import MOST_EXPERTS, Route
from xnorm._steps.row_sum import RowSum
from xnorm._steps.scale import Scale
from xnorm._steps.smooth import Smooth
from xnorm._steps.static_scale import StaticScale
from xnorm._steps.store import Store

DType = Any  # the framework's object, or its name
Pair = Any  # two arrays, either of which may be None
Steps = list[Step]


def _norm(
    x: Array,
    weight: Array | None,
    bias: Array | None,
    centred: bool,
    before: Sequence[Step] = (),
    after: Sequence[Step] = (),
    x_norm: Array | None = None,
    *,
    eps: float = 1e-6,
    group_size: int | None = None,
    weight_offset: float = 0.0,
    x_bias: Array | None = None,
    x_scale: Array | None = None,
    dropout: Dropout | None = None,
    modulation: Pair | None = None,
    rope: Rope | None = None,
    out_dtype: DType | None = None,
    quant: Quant | None = None,
) -> Steps:
    """What all the norms share. An add or a gate comes just `before` the norm, or a gate `after` it."""
    width, eps = width_of("x", x), check_eps(eps)
    group_size = _values.divisor("group_size", group_size, width)
    offset = _values.number("weight_offset", weight_offset)

    steps: Steps = [Read()]
    if x_bias is not None:
        steps.append(AddBias())
    if x_norm is not None:
        own_weight = Affine(offset=offset, group_size=group_size, name="x_norm")
        steps += [Normalise(centred, eps, group_size, prefix="x_"), own_weight, Round(x.dtype)]
    if x_scale is not None:
        steps.append(Scale())
    if dropout is not None and dropout.p:
        steps.append(Drop(float(dropout.p)))
    steps += [*before, Normalise(centred, eps, group_size)]
    if weight is not None or bias is not None:
        steps.append(
            Affine(weight is not None, bias is not None, 0.0 if weight is None else offset, group_size)
        )
    if modulation is not None:
        scale, shift = _present("modulation", modulation, "(scale, shift)")
        steps += [Modulate(scale, shift)] if scale or shift else []
    steps += after
    if rope is not None:
        steps.append(_rotate(rope, group_size or width, width))
    return [*steps, *_ending(_dtype("out_dtype", out_dtype, x.dtype), quant, width)]


@shares(_norm)
def rms_norm(x: Array, weight: Array | None = None, bias: Array | None = None, **options: Any) -> Steps:
    """`x / sqrt(mean(x²) + eps) * (weight + weight_offset) + bias` over the last axis, in fp32.

    Args:
        x: An array of any number of leading axes.
        weight: A vector of the width or of `group_size`. None is a scale of 1.
        bias: Likewise.
        eps: Added to the variance.
        group_size: Take statistics per run of this many columns.
        weight_offset: Added to `weight` in fp32. Gemma uses 1.
        x_bias: A vector added to `x` first.
        x_scale: Multiplies `x + x_bias`. A vector, or an array of `x`'s rank with 1 on any axes.
        dropout: An `xnorm.Dropout`, applied after that.
        modulation: `(scale, shift)`, for `y * (1 + scale) + shift`. Each may be None, and broadcasts as
            `x_scale` does, except along the last axis.
        rope: An `xnorm.Rope`, applied last.
        out_dtype: The dtype of the result; by default that of `x`.
        quant: Quantise the result, and return an `xnorm.Quantized`.
        backend: "auto", "triton", "native" or "interpret".
        out: In PyTorch, a buffer for the result, or for its values with `quant`. It may be an input, and
            takes no gradient.
        scale_out: In PyTorch, a buffer for the scales.
    """
    return _norm(x, weight, bias, False, **options)


@shares(_norm)
def layer_norm(x: Array, weight: Array | None = None, bias: Array | None = None, **options: Any) -> Steps:
    """`(x - mean) / sqrt(var + eps) * (weight + weight_offset) + bias`. Options are as in `rms_norm`."""
    return _norm(x, weight, bias, True, **options)


@shares(_norm)
def rms_norm_gated(
    x: Array,
    weight: Array | None,
    z: Array | None,
    bias: Array | None = None,
    *,
    norm_before_gate: bool = True,
    activation: str = "silu",
    **options: Any,
) -> Steps:
    """`rms_norm(x) * act(z)`, or `rms_norm(x * act(z))` if not `norm_before_gate`.

    Qwen3-Next has the norm first, and Mamba-2 the gate. `activation` is "silu" or "sigmoid". With `z=None`
    there is no gate. Other options are as in `rms_norm`.
    """
    return _norm(x, weight, bias, False, *_gate(z, norm_before_gate, activation), **options)


@shares(_norm)
def layer_norm_gated(
    x: Array,
    weight: Array | None,
    z: Array | None,
    bias: Array | None = None,
    *,
    norm_before_gate: bool = True,
    activation: str = "silu",
    **options: Any,
) -> Steps:
    """`rms_norm_gated`, with `layer_norm` as its norm."""
    return _norm(x, weight, bias, True, *_gate(z, norm_before_gate, activation), **options)


@shares(_norm)
def add_rms_norm(
    x: Array,
    residual: Array | None,
    weight: Array | None = None,
    bias: Array | None = None,
    *,
    residual_dtype: DType | None = None,
    x_norm: Array | None = None,
    **options: Any,
) -> Steps:
    """`(rms_norm(h), h)` for `h = x + residual`, rounded to `residual_dtype`.

    That dtype defaults to the promoted dtype of the two. With `x_norm`, a weight, `x` first gets a norm of
    its own, as in Gemma. In PyTorch, `residual_out` is a buffer for `h`. Other options are as in `rms_norm`.
    """
    return _norm(x, weight, bias, False, _add(x, residual, residual_dtype), (), x_norm, **options)


@shares(_norm)
def add_layer_norm(
    x: Array,
    residual: Array | None,
    weight: Array | None = None,
    bias: Array | None = None,
    *,
    residual_dtype: DType | None = None,
    x_norm: Array | None = None,
    **options: Any,
) -> Steps:
    """`add_rms_norm`, with `layer_norm` as its norm."""
    return _norm(x, weight, bias, True, _add(x, residual, residual_dtype), (), x_norm, **options)


def l2_norm(
    x: Array,
    *,
    eps: float = 1e-6,
    group_size: int | None = None,
    rope: Rope | None = None,
    quant: Quant | None = None,
) -> Steps:
    """`x / sqrt(sum(x²) + eps)`, over the last axis or each group of it. Options are as in `rms_norm`."""
    width = width_of("x", x)
    group_size = _values.divisor("group_size", group_size, width)
    rotation = [] if rope is None else [_rotate(rope, group_size or width, width)]
    norm = Normalise(False, check_eps(eps), group_size, summed=True)
    return [Read(), norm, *rotation, *_ending(x.dtype, quant, width)]


def rope(
    x: Array,
    cos: Array,
    sin: Array,
    *,
    interleaved: bool = False,
    per_pair: bool = False,
    head_size: int | None = None,
    quant: Quant | None = None,
) -> Steps:
    """`x * cos + turn(x) * sin` on the first columns of each head. See `xnorm.Rope` for the options."""
    width = width_of("x", x)
    rotation = _rotate(Rope(cos, sin, interleaved, per_pair, head_size), width, width)
    return [Read(), rotation, *_ending(x.dtype, quant, width)]


def activation(x: Array, kind: str, *, x_bias: Array | None = None, quant: Quant | None = None) -> Steps:
    """`act(x + x_bias)`, for "silu", "sigmoid", "gelu", "gelu_tanh", "quick_gelu", "relu" or "relu2"."""
    width, bias = width_of("x", x), [] if x_bias is None else [AddBias()]
    return [
        Read(),
        *bias,
        Activate(_values.choice("kind", kind, ACTIVATIONS)),
        *_ending(x.dtype, quant, width),
    ]


def glu(
    gate: Array,
    up: Array | None = None,
    *,
    activation: str = "silu",
    x_bias: Pair | Array | None = None,
    alpha: float = 1.0,
    limit: float | None = None,
    limit_after: bool = False,
    up_offset: float = 0.0,
    interleaved: bool = False,
    quant: Quant | None = None,
) -> Steps:
    """`act(min(gate, limit)) * (clip(up, -limit, limit) + up_offset)`, in fp32.

    The first factor is rounded to `gate`'s dtype. Exactly at a limit, the gradient passes.

    Args:
        gate: An array of any number of leading axes. With `up=None` it is packed: first the gate, then up.
        up: An array of the same shape.
        activation: Any that the function `activation` takes.
        x_bias: Added first: a vector of the packed width, or for two inputs a pair of vectors.
        alpha: Makes SiLU `g * sigmoid(alpha * g)`.
        limit: None for no limit.
        limit_after: The first factor is `min(act(gate), limit)` instead.
        up_offset: gpt-oss uses 1.
        interleaved: In a packed input, the gate and up alternate by column.
    """
    packed = up is None
    width = width_of("gate", gate, 2 if packed else 1)
    activation, alpha = _values.choice("activation", activation, ACTIVATIONS), _values.number("alpha", alpha)
    if alpha != 1 and activation != "silu":
        raise ValueError(f"alpha must be 1 unless the activation is 'silu', got {alpha} with {activation!r}")
    if _values.flag("interleaved", interleaved) and not packed:
        raise ValueError("interleaved is for a packed input; expected up=None")
    if packed and isinstance(x_bias, (tuple, list)):
        raise TypeError(
            f"x_bias must be one vector of the packed width, {2 * width}, got a {type(x_bias).__name__}"
        )

    biases = (x_bias is not None, x_bias is not None)
    if x_bias is not None and not packed:
        biases = _present("x_bias", x_bias, "(gate's, up's), since there are two inputs")
    limit = None if limit is None else _values.number("limit", limit, least=0.0)
    after = _values.flag("limit_after", limit_after) and limit is not None
    options = bool(interleaved), biases, alpha, limit, after, _values.number("up_offset", up_offset)
    dtype = gate.dtype if up is None else promote(gate.dtype, up.dtype)
    return [Glu(activation, gate.dtype, packed, *options), *_ending(dtype, quant, width)]


def geglu(
    gate: Array, up: Array | None = None, *, approximate: str = "none", quant: Quant | None = None
) -> Steps:
    """`gelu(gate) * up`; `approximate` is "none" or "tanh". With `up=None`, `gate` holds both halves."""
    exact = _values.choice("approximate", approximate, ("none", "tanh")) == "none"
    return glu(gate, up, activation="gelu" if exact else "gelu_tanh", quant=quant)


def swiglu(gate: Array, up: Array | None = None, *, quant: Quant | None = None) -> Steps:
    """`silu(gate) * up`. With `up=None`, `gate` is a packed projection: first the gate, then up."""
    return glu(gate, up, quant=quant)


def quantize(x: Array, quant: Quant) -> Steps:
    """Quantise `x` as it is. Returns an `xnorm.Quantized`, or with `quant.transposed` a pair of them."""
    width = width_of("x", x)
    if quant is None:
        raise TypeError("quant must be an xnorm.Quant, got None")
    return [Read(), *_ending(x.dtype, quant, width)]


def route(expert_ids: Array, num_experts: int) -> Steps:
    """Sort the tokens' slots by expert, then by token, then by slot. Nothing waits for the device.

    Returns a routing, for `dispatch` and `combine`. Its `sizes` count each expert's rows, and its `offsets`
    are their running sum. Both are int32.

    Args:
        expert_ids: `[tokens, slots]`, in int32 or int64. An id outside `[0, num_experts)` is an expert on
            another device: its slot gets no row here.
        num_experts: From 1 to 4096.
    """
    slots = width_of("expert_ids", expert_ids, dtypes=INTEGERS)
    if len(expert_ids.shape) != 2:
        raise ValueError(f"expert_ids must have shape [tokens, slots], got {expert_ids.shape}")
    if isinstance(expert_ids.shape[0], int) and expert_ids.shape[0] * slots >= 2**31:
        raise ValueError(f"expert_ids must have fewer than 2^31 elements, got shape {expert_ids.shape}")
    experts = _values.integer_or_none("num_experts", num_experts)
    if experts is None or not 1 <= experts <= MOST_EXPERTS:
        raise ValueError(f"num_experts must be from 1 to {MOST_EXPERTS}, got {experts}")
    return [Route(experts)]


def dispatch(x: Array, routing: Routing, *, quant: Quant | None = None) -> Steps:
    """Copy each token's row of `x` to its experts: from `[tokens, width]` to `[tokens * slots, width]`.

    The rows come in the order of `route`. Those past the last expert's are zero.
    """
    width, (tokens, slots) = width_of("x", x), _slots(routing)
    if len(x.shape) != 2 or x.shape[0] != tokens:
        raise ValueError(f"x must have a row for each token, {(tokens, width)}, got shape {x.shape}")
    return [Dispatch(slots), *_ending(x.dtype, quant, width)]


def combine(y: Array, routing: Routing, weights: Array | None = None, *, quant: Quant | None = None) -> Steps:
    """Add up each token's rows of `y`: from `[tokens * slots, width]` to `[tokens, width]`.

    The sum is in fp32, in order of slot, and `weights` is `[tokens, slots]`. The rows past the last expert's
    are never read, and their gradient is zero.
    """
    width, (tokens, slots) = width_of("y", y), _slots(routing)
    if len(y.shape) != 2 or y.shape[0] != tokens * slots:
        raise ValueError(f"y must have a row for each slot, {(tokens * slots, width)}, got shape {y.shape}")
    return [*combining(slots, weights is not None), *_ending(y.dtype, quant, width)]


def _slots(routing: Routing) -> tuple[int, int]:
    shape = tuple(getattr(getattr(routing, "places", None), "shape", ()))
    if len(shape) != 2:
        raise TypeError("routing must be what `route` returns")
    return shape[0], int(shape[1])


def check_eps(eps: Any) -> float:
    return _values.number("eps", eps, least=0.0)


def check_activation(activation: Any) -> str:
    return _values.choice("activation", activation, ("silu", "sigmoid"))


def _gate(z: Array | None, norm_before_gate: Any, activation: Any) -> tuple[Steps, Steps]:
    """The steps before the norm, and those after it."""
    check_activation(activation)
    if not isinstance(norm_before_gate, (int, Real)) or norm_before_gate not in (0, 1):
        raise TypeError(f"norm_before_gate must be True or False, got {norm_before_gate!r}")
    gate: Steps = [] if z is None else [Gate(activation)]
    return ([], gate) if norm_before_gate else (gate, [])


def _add(x: Array, residual: Array | None, dtype: DType) -> Steps:
    width_of("x", x)
    promoted = x.dtype if residual is None else promote(x.dtype, residual.dtype)
    return [AddResidual(_dtype("residual_dtype", dtype, promoted), residual is not None)]


def _present(name: str, pair: Any, meaning: str) -> tuple[bool, bool]:
    if not isinstance(pair, (tuple, list)) or len(pair) != 2:
        came = f"{len(pair)} items" if isinstance(pair, (tuple, list)) else "one array"
        raise TypeError(f"{name} must be a pair, {meaning}, got {came}")
    return pair[0] is not None, pair[1] is not None


def _rotate(rope: Rope, default_head: int, width: int) -> Step:
    head = _values.divisor("head_size", rope.head_size, width) or default_head
    shape = tuple(getattr(rope.cos, "shape", ()))
    if not shape:
        came = shape if hasattr(rope.cos, "shape") else rope.cos
        raise TypeError(f"cos must be an array with at least one axis, got {came!r}")
    rotated = 2 * shape[-1] if rope.per_pair else shape[-1]
    if rotated % 2 or not 0 < rotated <= head:
        most = f"{head // 2}, half of a head" if rope.per_pair else f"{head}, a head, and be even"
        raise ValueError(f"cos must have a last axis from 1 to {most}, got shape {shape}")
    return Rotate(head, rotated, bool(rope.interleaved), bool(rope.per_pair))


def _ending(dtype: str, quant: Quant | None, width: int) -> Steps:
    """The steps that write `y`, which would have this dtype if it were not quantised."""
    if quant is None:
        return [Store(dtype)]
    _quant.check_quant(quant)  # one from a pickle was not checked when it was made
    steps: Steps = [Round(dtype)]
    if quant.smooth is not None:
        steps.append(Smooth())
    if quant.clamp is not None:
        steps.append(Clamp())
    if quant.with_sum:
        steps.append(RowSum())
    return [*steps, _quantising(quant, width)]


def _quantising(quant: Quant, width: int) -> Step:
    dtype, transposed, column_major = _quant.dtype_of(quant), bool(quant.transposed), bool(quant.column_major)
    if dtype in BLOCK_FORMATS:
        if width % BLOCK_FORMATS[dtype]:
            raise ValueError(
                f"{dtype} needs a width that is a multiple of {BLOCK_FORMATS[dtype]}, got {width}"
            )
        layout = transposed, column_major, bool(quant.swizzle)
        if dtype == "nvfp4":
            return TwoLevelScale(dtype, *layout, quant.scale is not None)
        return MicroScale(dtype, *layout)
    if quant.scale is not None:
        return StaticScale(dtype, transposed=transposed)
    rows, columns = _quant.group_of(quant)
    if rows == 1:
        columns = _values.divisor("quant.group_size", columns, width)
    rounding = float(quant.min_scale or 0.0), bool(quant.power_of_two)
    return DynamicScale(dtype, columns, *rounding, column_major, transposed, rows, quant._least_amax)


def _dtype(name: str, dtype: DType, default: str) -> str:
    return default if dtype is None else _values.dtype(name, dtype, FLOATS)
