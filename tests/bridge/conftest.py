import jax
import pytest


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    """PyTorch's name of a device, which is JAX's default device for the test."""
    with jax.default_device(jax.devices("cpu" if request.param == "cpu" else "gpu")[0]):
        yield request.param
