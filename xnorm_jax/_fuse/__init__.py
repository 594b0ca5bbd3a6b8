"""`fuse` and `explain`: trace a function, put xnorm's ops into its jaxpr, and leave the rest to XLA.

arguments   from a call on any pytrees to a function of arrays, with NNX's `state`
statements  a jaxpr as one flat list, and how to run that again
casts       one statement for the `fp8.dot`s that share an input
reader      from statements to the core's neutral graph, by the rules of `primitives` and `complexes`
writer      one op that the core has found, as a statement
rewrite     all that for a jaxpr, and for the bodies of its loops and branches
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any, TypeVar, overload

import jax
from jax.tree_util import Partial

from xnorm import _backend
from xnorm._recognise.report import Report
from xnorm_jax import _launch
from xnorm_jax._fuse.arguments import Form, Given, model_of
from xnorm_jax._fuse.rewrite import Rewrite

Result = TypeVar("Result")


@overload
def fuse(f: Callable[..., Result], *, backend: str = "auto") -> Callable[..., Result]: ...
@overload
def fuse(*, backend: str = "auto") -> Callable[[Callable[..., Result]], Callable[..., Result]]: ...
def fuse(f: Any = None, *, backend: str = "auto") -> Any:
    """Returns a function that computes what `f` does, with each chain of steps in it as one of xnorm's ops.

    It is also a decorator, with or without arguments. `f` is any function of pytrees, or a model. It is
    traced as by `jax.jit`, except that leaves that are not arrays stay as they are. Put `grad` outside it.
    For a model, the result is a pytree that holds it, so it can be trained in the model's place.

    With `backend="auto"` and no GPU, nothing is replaced, and `f` is simply called.
    """
    _backend.check_backend(backend)
    if f is None:
        return functools.partial(fuse, backend=backend)
    _check(f)

    def rewritten(form: Form, arrays: list[Any]) -> Any:
        jaxpr, structure = form.trace(arrays)
        return jax.tree.unflatten(structure, Rewrite(jaxpr, backend).run(*arrays))

    rewritten.__name__ = getattr(f, "__name__", type(f).__name__)
    compiled = jax.jit(rewritten, static_argnums=0)
    replaces = functools.cache(lambda: _replaces(backend))  # not yet, since it starts JAX's backend

    def run(f: Any, /, *args: Any, **kwargs: Any) -> Any:
        if not replaces():
            return f(*args, **kwargs)
        given = Given(f, args, kwargs)
        if given.form.is_hashable():
            return given.finish(compiled(given.form, given.arrays))
        return given.finish(jax.jit(functools.partial(rewritten, given.form))(given.arrays))

    if (model := model_of(f)) is not None:
        return Partial(run, model)  # a closure would hide its parameters from `grad` and from optimisers
    return functools.wraps(f, updated=())(lambda *args, **kwargs: run(f, *args, **kwargs))


def explain(f: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Report:
    """Says which of a function's code `fuse` would run on xnorm's kernels.

    It only traces `f` on these arguments, so a `jax.ShapeDtypeStruct` may stand for an array. It needs no
    GPU, and says what a GPU would get.
    """
    _check(f)
    _check_version()
    given = Given(f, args, kwargs)
    return Rewrite(given.form.trace(given.arrays)[0], "auto").report


def _check(f: Any) -> None:
    if not callable(f):
        raise TypeError(f"f must be a function or a model, got {type(f).__name__}")


def _replaces(backend: str) -> bool:
    gpu, where = _launch.gpu() is not None, jax.default_backend()
    chosen = _backend.choose(backend, gpu=gpu, where=where, float64=False, obstacle=_launch.obstacle)
    if backend == "auto" and chosen == "native":
        return False
    _check_version()
    return True


def _check_version() -> None:
    if _backend.older(jax.__version__, "0.11"):
        raise _backend.Unavailable(f"reading a function needs jax 0.11 or newer, got {jax.__version__}")
