"""`from_jax` and `from_torch`: what crosses, what is shared, and what is refused."""

import gc
import subprocess
import sys
import weakref
from collections import OrderedDict, defaultdict

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch
from flax.core import FrozenDict

from xnorm import Quantized
from xnorm_jax import from_torch
from xnorm_torch import from_jax

WIDE = ["int64", "uint64", "float64", "complex128"]
DTYPES = [
    *("bool", "int8", "int16", "int32", "uint8", "uint16", "uint32"),
    *("float16", "bfloat16", "float32", "complex64"),
    *("float8_e4m3fn", "float8_e4m3fnuz", "float8_e5m2", "float8_e5m2fnuz", "float8_e8m0fnu"),
    *WIDE,
]


def grid(device, dtype=torch.float32):
    return torch.arange(8 * 32, device=device).reshape(8, 32).to(dtype)


def complex_grid(device):
    return torch.complex(grid(device), grid(device) + 1)


def assert_same(array, tensor):
    """Equal on the host, and also as a compiled program reads the array."""
    expected = tensor.resolve_conj().resolve_neg().cpu().numpy()
    np.testing.assert_array_equal(array, expected, strict=True)
    np.testing.assert_array_equal(jnp.negative(array), -expected, strict=True)


@pytest.mark.parametrize("name", DTYPES)
def test_every_dtype_crosses_with_its_bits(name, device):
    bits = torch.arange(256, dtype=torch.uint8, device=device)
    tensor = (bits % 2 if name == "bool" else bits).view(getattr(torch, name))
    with jax.enable_x64(name in WIDE):
        array, copied = from_torch(tensor, copy=False), from_torch(tensor[::2])
        back = from_jax(array, copy=False)
    expected = tensor.view(torch.uint8).cpu().numpy().view(getattr(jnp, name))
    assert array.dtype == copied.dtype == expected.dtype
    assert np.asarray(array).tobytes() == expected.tobytes()
    assert np.asarray(copied).tobytes() == expected[::2].tobytes()
    assert (back.dtype, back.device, back.data_ptr()) == (tensor.dtype, tensor.device, tensor.data_ptr())


SHARED = {
    "dense": lambda x: x,
    "transposed": lambda x: x.T,
    "permuted": lambda x: x.view(2, 4, 32).permute(1, 2, 0),
    "rows": lambda x: x[2:5],
    "0-d": lambda x: x[1, 0],
    "one row of a column slice": lambda x: x[:1, :7],
    "unit axis of stride 0": lambda x: x.as_strided((8, 1, 32), (32, 0, 1)),
    "unit axis of stride 5, transposed": lambda x: x.as_strided((32, 1, 8), (1, 5, 32)),
}


@pytest.mark.parametrize("view", SHARED.values(), ids=SHARED)
def test_dense_layouts_are_shared(view, device):
    tensor = view(grid(device))
    array = from_torch(tensor, copy=False)
    assert array.unsafe_buffer_pointer() == tensor.data_ptr()
    assert_same(array, tensor)
    back = from_jax(array)
    assert back.data_ptr() == tensor.data_ptr()
    assert torch.equal(back, tensor)


@pytest.mark.parametrize("strides", [(32, 0, 1), (32, 1, 1), (32, 999, 1)])
def test_a_unit_axis_stride_makes_no_new_layout(strides, device):
    array = from_torch(grid(device).as_strided((8, 1, 32), strides))
    assert array.format.layout.major_to_minor == (0, 1, 2)


COPIED = {
    "has gaps": lambda device: grid(device)[:, :16],
    "is expanded": lambda device: grid(device)[0].expand(3, 32),
    "overlaps": lambda device: grid(device).view(-1).unfold(0, 4, 2),
    "not aligned": lambda device: grid(device).view(-1)[1:],
    "conjugate bit": lambda device: complex_grid(device).conj(),
    "negative bit": lambda device: complex_grid(device).conj().imag,
}


@pytest.mark.parametrize("cause", COPIED)
def test_other_layouts_are_copied_or_refused(cause, device):
    tensor = COPIED[cause](device)
    assert_same(from_torch(tensor), tensor)
    with pytest.raises(ValueError, match=rf"the array at \['x'\] cannot be shared.*{cause}"):
        from_torch({"x": tensor}, copy=False)


@pytest.mark.parametrize("shape", [(0,), (0, 3), (4, 0, 1)])
def test_empty_arrays(shape, device):
    tensor = torch.empty(shape, device=device)
    array = from_torch(tensor, copy=False)
    assert_same(array, tensor)
    for back in from_jax([array, jnp.zeros(shape)], copy=False):
        assert (back.shape, back.device) == (shape, tensor.device)


def test_copies_do_not_see_later_writes(device):
    tensor = grid(device)
    array = from_torch(tensor, copy=True)
    tensor.zero_()
    from_jax(array, copy=True).zero_()
    assert_same(array, grid(device))


def test_nesting_order_and_other_leaves_are_kept():
    x, other = torch.ones(2), np.ones(2)
    tree = {
        "z": [x, (x, None, "text", other)],
        0: Quantized(x, x, None),
        "state": OrderedDict(b=x, a=x),
        "default": defaultdict(list, a=x),
        "frozen": FrozenDict(a=x),
        "max": torch.return_types.max((x, x)),
        "size": x.shape,
    }
    arrays = from_torch(tree)
    for result, kind in (arrays, jax.Array), (from_jax(arrays), torch.Tensor):
        assert [(key, type(item)) for key, item in result.items()] == [(k, type(v)) for k, v in tree.items()]
        assert list(result["state"]) == ["b", "a"]
        assert result["z"][1][1:3] == (None, "text") and result["z"][1][3] is other
        leaves = [result["z"][0], result["z"][1][0], result[0].scale, result["max"].values]
        leaves += [result[key]["a"] for key in ("state", "default", "frozen")]
        assert all(isinstance(leaf, kind) for leaf in leaves)


def test_a_tensor_that_requires_grad_is_detached(device):
    parameter = torch.nn.Parameter(grid(device))
    assert from_torch(parameter, copy=False).unsafe_buffer_pointer() == parameter.data_ptr()
    assert parameter.requires_grad


def test_an_array_on_another_cpu_device_is_an_ordinary_cpu_tensor():
    tensor = from_jax(jax.device_put(np.ones(4, np.float32), jax.devices("cpu")[-1]))
    assert tensor.device == torch.device("cpu")
    assert torch.equal(tensor + torch.ones(4), torch.full((4,), 2.0))


@pytest.mark.parametrize("name", WIDE)
def test_narrowing_is_refused(name):
    with pytest.raises(TypeError, match=rf"at \[1\] has dtype torch.{name}.*narrow.*jax_enable_x64"):
        from_torch([torch.ones(1), torch.ones(1, dtype=getattr(torch, name))])


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: from_torch(torch.ones(2, device="meta")), ValueError, "is on meta"),
        (lambda: from_torch(torch.ones(2).to_sparse()), TypeError, "sparse"),
        (lambda: from_torch(torch.empty(2, dtype=torch.int4)), TypeError, "int4, which JAX cannot read"),
        (lambda: torch.vmap(from_torch)(torch.ones(2, 2)), TypeError, "no memory of its own"),
        (lambda: from_torch(torch.ones(2), copy="yes"), TypeError, "copy is 'yes'"),
        (lambda: from_jax(jnp.ones(2, jnp.int4)), TypeError, "int4, which PyTorch cannot read"),
        (lambda: from_jax(jax.random.key(0)), TypeError, "key_data"),
        (lambda: jax.jit(from_jax)(jnp.ones(2)), TypeError, "tracer.*wrap_torch"),
    ],
)
def test_refusals(call, error, message):
    with pytest.raises(error, match=message):
        call()


def test_a_deleted_array_is_refused():
    array = jnp.ones(2)
    array.delete()
    with pytest.raises(ValueError, match="deleted"):
        from_jax(array)


@pytest.mark.parametrize("spec", [jax.P("x"), jax.P()], ids=["sharded", "replicated"])
def test_an_array_on_several_devices_is_refused(spec):
    mesh = jax.sharding.Mesh(jax.devices("cpu")[:2], "x")
    with pytest.raises(ValueError, match="spread over 2 devices"):
        from_jax(jax.device_put(np.ones(4, np.float32), jax.NamedSharding(mesh, spec)))


def test_a_view_outlives_its_deleted_array(device):
    array = jnp.full(4096, 7.0)
    view = from_jax(array)[1:]
    array.delete()
    jax.block_until_ready([jnp.full(4096, -1.0) for _ in range(8)])
    assert (view == 7).all()


def test_a_tensor_lives_as_long_as_its_array(device):
    tensor = grid(device)
    storage = weakref.ref(tensor.untyped_storage())
    arrays = from_torch([tensor])
    del tensor
    gc.collect()
    assert storage() is not None
    del arrays
    assert storage() is None


@pytest.mark.parametrize(("frontend", "other"), [("xnorm_torch", "jax"), ("xnorm_jax", "torch")])
def test_the_other_framework_is_needed_only_at_the_first_call(frontend, other):
    script = f"import sys; sys.modules['{other}'] = None; import {frontend} as x; x.from_{other}([])"
    stderr = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True).stderr
    assert f"ImportError: from_{other} and wrap_{other} need" in stderr
