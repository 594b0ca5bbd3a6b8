"""JAX's part of `python -m xnorm`."""

import jax

from xnorm._backend import Survey
from xnorm_jax import _launch


def survey() -> Survey:
    devices = [device.device_kind for device in jax.local_devices()]
    return Survey(devices, _launch.gpu() is not None, _launch.obstacle())
