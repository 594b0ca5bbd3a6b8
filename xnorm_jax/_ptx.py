"""A kernel as `triton_call` gets it, and a script that compiles one to PTX in a process of its own.

The script reads a pickled request and writes a pickled answer. It is run by its path, since this package
imports JAX, which takes longer than most kernels do. It repeats jax-triton's calls into Triton's private
stages, because `triton.compile` would also hash all of Triton and run an assembler, and XLA takes the PTX.
"""

from __future__ import annotations

import pickle
import sys
from collections.abc import Sequence
from typing import Any

import triton
from triton._C.libtriton import ir

from xnorm import _compile
from xnorm._constants import Constants
from xnorm._kernels import OUTPUTS, entry, view_of
from xnorm._plan import Kernel
from xnorm._source import source_digest


def constants(kernel: Kernel, over: tuple[int, int] | None) -> dict[str, Any]:
    """`over` has the places of an input, and of the output that is written over it."""
    fixed = _compile.constants(kernel)
    if over is None:
        return fixed
    return {OUTPUTS[len(kernel.writes) - 1]: None, **fixed, "op": Constants(_InPlace(view_of(kernel), *over))}


class _InPlace:
    """A kernel's view, with one pointer for an input and an output: `triton_call` passes it only once."""

    def __init__(self, view: Any, read: int, written: int) -> None:
        self._view, self._read, self._written = view, read, written

    def arrays(self, inputs: Sequence[Any], outputs: Sequence[Any], numbers: Sequence[Any]) -> Any:
        outputs = (*outputs[: self._written], inputs[self._read], *outputs[self._written :])
        return self._view.arrays(inputs, outputs, numbers)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._view, name)

    def __repr__(self) -> str:
        return f"{self._view!r}, with output {self._written} over input {self._read}"


def _answer(
    digest: str, kernel: Kernel, over: Any, signature: Any, hints: Any, target: Any, given: Any
) -> tuple[str, int, str, str]:
    """The kernel's name, its bytes of shared memory, its PTX and its Triton IR."""
    assert digest == source_digest(), "xnorm's files have changed since the caller read them"
    backend, context = triton.compiler.make_backend(target), ir.context()
    options = backend.parse_options(given)
    ir.load_dialects(context)
    backend.load_dialects(context)
    source = triton.compiler.ASTSource(entry, signature, constants(kernel, over), hints)
    functions = backend.get_codegen_implementation(options)
    code = source.make_ir(target, options, functions, backend.get_module_map(), context)
    ttir = str(code)
    found: dict[str, Any] = {}
    for stage in (backend.make_ttir, backend.make_ttgir, backend.make_llir, backend.make_ptx):
        code = stage(code, found, options, target.arch)
    assert not found["global_scratch_size"], "the answer has no place for it"
    return found["name"], found["shared"], code, ttir


if __name__ == "__main__":
    sys.stdout.buffer.write(pickle.dumps(_answer(*pickle.load(sys.stdin.buffer))))
