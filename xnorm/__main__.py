"""`python -m xnorm`: versions, devices, the backend that each frontend would use, and how to mend it."""

from __future__ import annotations

import importlib
import os
import platform
import shutil
from importlib.util import find_spec

from xnorm import __version__
from xnorm._backend import Obstacle, Survey, version

DISTRIBUTIONS = ("torch", "triton", "jax", "jaxlib", "jax-triton", "flax", "numpy")
# For each framework, the command that brings its CUDA build.
FRAMEWORKS = {"torch": "pip install --force-reinstall torch", "jax": 'pip install -U "jax[cuda13]"'}


def describe(framework: str) -> list[str]:
    if find_spec(framework) is None:
        return ["not installed", f'to add it, in a clone of xnorm: pip install ".[{framework}]"']
    try:
        # By name, and only here: the core must not depend on a frontend.
        survey: Survey = importlib.import_module(f"xnorm_{framework}._survey").survey()
    except Exception as error:  # whatever is broken, the rest of the report is still of use
        return [f"cannot start: {error}", f"to mend it: {FRAMEWORKS[framework]}"]
    obstacle = survey.obstacle
    if not survey.gpu and shutil.which("nvidia-smi"):
        obstacle = Obstacle(
            f"this machine has NVIDIA's driver, but {framework} sees no GPU", FRAMEWORKS[framework]
        )
    lines = [f"devices: {', '.join(survey.devices)}"]
    lines.append(f"backend: {'triton' if survey.gpu and obstacle is None else 'native'}")
    if obstacle is not None:
        when = "" if survey.gpu else "for the kernels on a GPU: "
        lines += [f"{when}{obstacle.reason}", f"to mend it: {obstacle.remedy}"]
    return lines


def main() -> None:
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
    print(f"xnorm {__version__}, Python {platform.python_version()}")
    print(", ".join(f"{name} {version(name) or 'absent'}" for name in DISTRIBUTIONS))
    for framework in FRAMEWORKS:
        print(f"\nxnorm_{framework}")
        for line in describe(framework):
            print(f"  {line}")


if __name__ == "__main__":
    main()
