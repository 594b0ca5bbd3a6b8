"""What importing does, and what it can do without."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent


def python(*arguments, **environment):
    path = os.pathsep.join(filter(None, (str(ROOT), os.environ.get("PYTHONPATH"))))
    done = subprocess.run(
        [sys.executable, *arguments],
        env=os.environ | environment | {"PYTHONPATH": path},
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stderr
    return done.stdout


@pytest.mark.parametrize(
    ("package", "absent", "check"),
    [
        ("xnorm", "torch jax triton", "assert xnorm.Quant('int8').scale is None"),
        (
            "xnorm_torch",
            "jax triton transformers",
            "import torch, xnorm_torch.compat; assert not torch.cuda.is_initialized();"
            "assert 'torch._dynamo' not in sys.modules;"
            "assert xnorm_torch.rms_norm(torch.ones(4), eps=0).sum() == 4",
        ),
        (
            "xnorm_jax",
            "torch flax triton jax_triton",
            "import jax; assert not jax._src.xla_bridge.backends_are_initialized();"
            "jax.config.update('jax_platforms', 'cpu');"
            "assert xnorm_jax.rms_norm(jax.numpy.ones(4), eps=0).sum() == 4",
        ),
    ],
    ids=["xnorm", "xnorm_torch", "xnorm_jax"],
)
def test_importing_needs_little_and_changes_nothing(package, absent, check):
    framework = package.partition("_")[2] or "sys"  # which may set variables of its own
    script = (
        f"import os, sys; sys.modules.update(dict.fromkeys({absent.split()})); import {framework};"
        f"before = dict(os.environ); import {package}; assert dict(os.environ) == before;"
        f"{check}; print('ok')"
    )
    assert python("-c", script) == "ok\n"


def test_loading_jax_triton_keeps_tritons_cache_and_nvidia_backend(tmp_path):
    if sys.version_info < (3, 12):
        pytest.skip("jax-triton 0.4 needs Python 3.12")
    script = (
        "import os; from xnorm_jax._jax_triton import load;"
        "print(load().triton_lib.cb.CUDABackend.__name__, os.environ['TRITON_CACHE_DIR'])"
    )
    assert python("-c", script, TRITON_CACHE_DIR=str(tmp_path)) == f"CUDABackend {tmp_path}\n"


def test_the_report_names_backends_and_remedies():
    report = python("-m", "xnorm")
    assert report.count("backend: ") == 2 and "torch 2." in report
    broken = python(
        "-c",
        "import sys, runpy; sys.modules['triton'] = None; runpy.run_module('xnorm', run_name='__main__')",
    )
    assert 'to mend it: pip install "triton>=3.6"' in broken and "backend: triton" not in broken
