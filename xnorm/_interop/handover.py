"""One array across, by DLPack: what is refused, what is shared, and what needs a copy."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from xnorm._interop import trees
from xnorm._interop.lifetime import SharedGpu

# The dtypes whose bits mean the same on both sides. Sub-byte types are packed differently.
_DTYPES = (
    *("bool", "int8", "int16", "int32", "int64", "uint8", "uint16", "uint32", "uint64"),
    *("float16", "bfloat16", "float32", "float64", "complex64", "complex128"),
    *("float8_e4m3fn", "float8_e4m3fnuz", "float8_e5m2", "float8_e5m2fnuz", "float8_e8m0fnu"),
)
# What JAX makes of a 64-bit dtype unless `jax_enable_x64` is set.
_NARROWED = {"int64": "int32", "uint64": "uint32", "float64": "float32", "complex128": "complex64"}
# Below these, in bytes, XLA silently copies on the CPU, and fails at the first use on a GPU.
_ALIGNMENT = {"cpu": 64, "cuda": 16}
_DLPACK_CPU = (1, 0)


class Refusal(Exception):
    """Why an array cannot cross, as a sentence that lacks its subject."""

    def __init__(self, error: type[Exception], reason: str) -> None:
        self._error, self._reason = error, reason

    def about(self, subject: str) -> Exception:
        return self._error(f"{subject} {self._reason}")


def each(convert: Callable[[Any], Any], items: Sequence[Any], name: Callable[[int], str]) -> list[Any]:
    """Convert every item. A refusal becomes an error that starts with the item's name."""
    converted = []
    try:
        for item in items:
            converted.append(convert(item))
    except Refusal as refusal:
        raise refusal.about(name(len(converted))) from None
    return converted


class Bridge:
    """Hands arrays between the two frameworks."""

    def __init__(self, torch: Any, jax: Any) -> None:
        self._torch, self._jax = torch, jax
        self._jax_dtypes = {getattr(torch, name): np.dtype(getattr(jax.numpy, name)) for name in _DTYPES}
        self._torch_dtypes = {theirs: ours for ours, theirs in self._jax_dtypes.items()}
        self._narrowed = {getattr(torch, wide): narrow for wide, narrow in _NARROWED.items()}
        self._gpus: dict[int, SharedGpu] = {}

    def tree_to_torch(self, tree: Any, copy: bool | None) -> Any:
        return self._map(self.to_torch, self._jax.Array, tree, copy)

    def tree_to_jax(self, tree: Any, copy: bool | None) -> Any:
        return self._map(self.to_jax, self._torch.Tensor, tree, copy)

    def to_torch(self, array: Any, copy: bool | None = None) -> Any:
        """A tensor on `array`'s memory. PyTorch can view every layout that JAX has."""
        device = self._device_of(array)
        self.torch_dtype(array.dtype)
        if device.platform == "cpu":
            tensor = self._torch.from_dlpack(array.__dlpack__())  # waits until the array is computed
        else:
            tensor = self._gpu(device.local_hardware_id).borrow(array)
        return tensor.clone() if copy else tensor

    def to_jax(self, tensor: Any, copy: bool | None = None) -> Any:
        """An array on `tensor`'s memory, or on a copy of it where JAX cannot view that."""
        self._require_memory(tensor)
        self.jax_dtype(tensor.dtype)
        tensor = tensor.detach()
        obstacle = _obstacle_to_sharing(tensor)
        if obstacle and copy is False:
            raise Refusal(
                ValueError, f"cannot be shared with JAX: {obstacle}. Pass copy=None to allow a copy"
            )
        if obstacle or copy or tensor.numel() == 0:
            # PyTorch makes the copy, so that it is ordered before the caller's next write to the original.
            tensor = tensor.clone(memory_format=self._torch.contiguous_format)
        tensor = _with_plain_unit_axes(tensor)
        if tensor.is_cuda:
            return self._gpu(tensor.get_device()).lend(tensor)
        return self._jax.dlpack.from_dlpack(_HostCapsule(self._torch.to_dlpack(tensor)))

    def torch_dtype(self, dtype: Any) -> Any:
        if dtype in self._torch_dtypes:
            return self._torch_dtypes[dtype]
        is_key = self._jax.dtypes.issubdtype(dtype, self._jax.dtypes.prng_key)
        advice = "Pass jax.random.key_data(key)" if is_key else "Cast it first"
        raise Refusal(TypeError, f"has dtype {dtype}, which PyTorch cannot read. {advice}")

    def jax_dtype(self, dtype: Any) -> Any:
        if dtype not in self._jax_dtypes:
            raise Refusal(TypeError, f"has dtype {dtype}, which JAX cannot read. Cast it first")
        if dtype in self._narrowed and not self._jax.config.jax_enable_x64:
            narrow = self._narrowed[dtype]
            raise Refusal(
                TypeError,
                f"has dtype {dtype}, which JAX would narrow to {narrow}. Cast it with .to(torch.{narrow}), "
                "or call jax.config.update('jax_enable_x64', True)",
            )
        return self._jax_dtypes[dtype]

    def _map(self, convert: Callable[..., Any], kind: type, tree: Any, copy: bool | None) -> Any:
        if copy is not None and not isinstance(copy, bool):
            raise TypeError(f"copy is {copy!r}; expected None, True or False")
        if isinstance(tree, kind):
            try:
                return convert(tree, copy)
            except Refusal as refusal:
                raise refusal.about("the array") from None
        convert = functools.partial(convert, copy=copy)
        arrays, skeleton = trees.split(self._jax, tree, lambda leaf: isinstance(leaf, kind))
        return skeleton.fill(each(convert, arrays, lambda i: f"the array at {skeleton.paths()[i]}"))

    def _device_of(self, array: Any) -> Any:
        if isinstance(array, self._jax.core.Tracer):
            raise Refusal(
                TypeError,
                "is a tracer, which has no memory. Under jit, grad or vmap, call PyTorch through "
                "xnorm_jax.wrap_torch",
            )
        if array.is_deleted():
            raise Refusal(ValueError, "has been deleted or donated. Hand it over before that")
        sharding = array.sharding
        device, *others = sharding.device_set
        if others:
            raise Refusal(
                ValueError,
                f"is spread over {len(others) + 1} devices; expected one. Gather it with "
                "jax.device_put(array, device), or hand over each array.addressable_shards[i].data",
            )
        if device.platform != "cpu" and (device.platform != "gpu" or sharding.memory_kind != "device"):
            raise Refusal(
                ValueError,
                f"is in the {sharding.memory_kind} memory of {device}; expected a CPU's or a GPU's own. "
                "Move it with jax.device_put",
            )
        return device

    def _require_memory(self, tensor: Any) -> None:
        if not (tensor.is_cuda or tensor.is_cpu):
            raise Refusal(ValueError, f"is on {tensor.device}; expected a CPU or CUDA tensor")
        if tensor.layout is not self._torch.strided or tensor.is_nested:
            raise Refusal(TypeError, "is sparse or nested; expected a dense tensor")
        try:
            has_memory = tensor.data_ptr() != 0 or tensor.numel() == 0
        except RuntimeError:
            has_memory = False
        if not has_memory:
            raise Refusal(
                TypeError,
                "has no memory of its own, as under torch.func or in a DTensor; expected a plain tensor",
            )

    def _gpu(self, index: int) -> SharedGpu:
        if index not in self._gpus:
            self._gpus.setdefault(index, SharedGpu(self._torch, self._jax, index))
        return self._gpus[index]


@functools.cache
def connect(torch: Any, jax: Any) -> Bridge:
    """The process's bridge between these two modules."""
    return Bridge(torch, jax)


def _obstacle_to_sharing(tensor: Any) -> str | None:
    """Why JAX cannot view this tensor's memory, if it cannot."""
    if tensor.numel() == 0:
        return None
    if tensor.is_neg():
        return "its negative bit is set"
    if tensor.is_conj():
        return "its conjugate bit is set"
    if not tensor.is_contiguous():
        dense_stride = 1
        for stride, size in sorted(zip(tensor.stride(), tensor.shape, strict=True)):
            if size > 1 and stride != dense_stride:
                fault = "is expanded" if stride == 0 else "has gaps" if stride > dense_stride else "overlaps"
                return f"its memory {fault} (shape {tuple(tensor.shape)}, strides {tensor.stride()})"
            dense_stride *= size
    alignment = _ALIGNMENT["cuda" if tensor.is_cuda else "cpu"]
    if tensor.data_ptr() % alignment:
        return f"its address is not aligned to {alignment} bytes"
    return None


def _with_plain_unit_axes(tensor: Any) -> Any:
    """Give size-1 axes row-major strides. JAX would read others as a new layout, and compile again."""
    return tensor.view(-1).view(tensor.shape) if 1 in tensor.shape and tensor.is_contiguous() else tensor


class _HostCapsule:
    """A CPU tensor's capsule. The tensor itself, when pinned, would have JAX put the array on a GPU."""

    def __init__(self, capsule: Any) -> None:
        self._capsule = capsule

    def __dlpack_device__(self) -> tuple[int, int]:
        return _DLPACK_CPU

    def __dlpack__(self, **_: Any) -> Any:
        return self._capsule
