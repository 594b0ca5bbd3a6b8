"""All that reaches into jax-triton: to import it without side effects, and to fill its cache of kernels."""

from __future__ import annotations

import functools
import os
import pickle
import subprocess
import sys
from collections.abc import Mapping, Sequence
from typing import Any

import jax

from xnorm._backend import older
from xnorm._plan import Kernel
from xnorm._source import source_digest


@functools.cache
def load() -> Any:
    # jax-triton 0.4 imports this constant of Triton 3.7. On 3.6, which torch 2.11 pins, it would quietly
    # drop its NVIDIA backend. Only tensor descriptors use the value, and the kernels have none.
    try:
        from triton.backends.nvidia import driver

        vars(driver).setdefault("TMA_TF32", 11)
    except ImportError:  # a build of Triton for AMD alone
        pass

    cache = os.environ.get("TRITON_CACHE_DIR")  # importing jax-triton deletes it
    try:
        import jax_triton
    finally:
        if cache is not None:
            os.environ["TRITON_CACHE_DIR"] = cache
    _keep_torch_out()
    return jax_triton


def _keep_torch_out() -> None:
    """The first time that Triton 3.6 looks at an argument, it imports PyTorch if it can, which takes seconds.

    It only wants a shortcut for tensors, and knows them by their `data_ptr` too.
    """
    import triton
    from triton._C.libtriton import native_specialize_impl
    from triton.backends.compiler import BaseBackend

    if "torch" not in sys.modules and older(triton.__version__, "3.7"):
        sys.modules["torch"] = None  # type: ignore[assignment]
        try:
            native_specialize_impl(BaseBackend, 0, False, False, False)
        finally:
            del sys.modules["torch"]


def number_types(numbers: Sequence[int]) -> tuple[str, ...]:
    """All that a kernel depends on of its integers."""
    return tuple(map(load().triton_lib.get_type_id, numbers))


def compile_in_a_process(
    kernel: Kernel, over: tuple[int, int] | None, arguments: list[Any], arch: int, options: Mapping[str, Any]
) -> None:
    """Put a kernel into the cache, where the lowering of a `triton_call` for an NVIDIA GPU will find it.

    `arguments` are the types of the inputs, the integers, and then the type of each output.
    """
    from xnorm._kernels import OUTPUTS, entry
    from xnorm_jax import _ptx

    library = load().triton_lib

    def compile_kernel(found: Any, target: Any, backend: Any, given: Any) -> tuple[Any, ...]:
        request = source_digest(), kernel, over, found.signature, found.attrs, target, given
        answer = subprocess.run(
            [sys.executable, "-P", _ptx.__file__],
            input=pickle.dumps(request),
            env={**os.environ, "PYTHONPATH": os.pathsep.join(sys.path), "OPENBLAS_NUM_THREADS": "1"},
            capture_output=True,
            check=True,
        )
        name, shared, ptx, ttir = pickle.loads(answer.stdout)
        made = library.triton_kernel_call_lib.TritonKernel(
            name, given["num_warps"], 1, shared, ptx, ttir, arch
        )
        return made, ttir, given, library.CompilationResult(ptx, name, shared, ttgir="", llir="")

    function, fixed = library.TritonFunction(entry), _ptx.constants(kernel, over)
    function._compile_kernel = compile_kernel
    placed, tree = jax.tree.flatten_with_path(arguments + [None] * (2 + len(OUTPUTS) - len(arguments)))
    paths, leaves = zip(*placed, strict=True)
    function.get_or_create_kernel(
        library.make_cuda_target,
        "cuda",
        leaves,
        [*map(library.get_type_id, leaves)],
        in_tree=tree,
        objpaths=[tuple(key.idx for key in path) for path in paths],
        compute_capability=arch,
        backend_options={**options, "debug": False, "num_ctas": 1},
        metaparams={name: value for name, value in fixed.items() if name not in OUTPUTS},
    )
