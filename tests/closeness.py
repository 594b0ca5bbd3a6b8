"""The accuracy promise, for tests that have a float64 result and a trusted fp32 one at hand."""

import numpy as np


def assert_as_accurate(got, trusted, exact):
    """At most twice the error of `trusted`, plus 8 fp32 ulps of the largest element."""
    assert (got.shape, got.dtype) == (trusted.shape, trusted.dtype)
    got, trusted, exact = (np.asarray(array).astype(np.float64) for array in (got, trusted, exact))
    assert np.abs(got - exact).max() <= 2 * np.abs(trusted - exact).max() + 8 * 2**-23 * np.abs(exact).max()
