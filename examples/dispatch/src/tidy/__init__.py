"""Three functions for untidy data. Each is plain NumPy, and has a faster implementation."""

import numpy as np

import ukernel as uk
from ukernel.selectors import dtype, importable, ndim, param, size


@uk.dispatch
def nanmean(x, axis=None, keepdims=False):
    """The mean of the elements that are not NaN."""
    return np.nanmean(x, axis, keepdims=keepdims)


# Bottleneck takes no tuple of axes, and raises another error than NumPy for an axis out of range.
ONE_AXIS_OR_ALL = param(axis=None) | param(axis=0) | param(axis=-1) | param(axis=1) & ndim(2, 3)


# Not float32, which Bottleneck sums in float32 and in order: its mean of 2²⁵ ones is 0.5.
@nanmean.implementation(
    when=dtype("float64")
    & ndim(1, 2, 3)
    & ONE_AXIS_OR_ALL
    & param(keepdims=False)
    & importable("bottleneck")
)
def bottleneck_nanmean(x, axis=None, keepdims=False):
    import bottleneck

    return np.float64(bottleneck.nanmean(x, axis))  # for a scalar, it gives a Python float


@uk.dispatch
def unique(x):
    """The distinct values, in order."""
    return np.unique(x)


@unique.implementation(when=dtype("uint8", "uint16"), prefer=dtype("uint8") | size(min=10_000))
def by_counting(x):
    return np.flatnonzero(np.bincount(x.ravel())).astype(x.dtype)


def with_gaps():
    x = np.arange(24.0).reshape(4, 6)
    x[x % 5 == 0] = np.nan
    for name in ("float32", "float64"):
        yield uk.Case(uk.TensorInfo((None, None), name))
        yield uk.Case(x.astype(name), -1.5)


@uk.dispatch(accuracy=uk.Accuracy(ulps=0), cases=with_gaps)
def fill_nan(x, value=0.0):
    """Replace each NaN in `x`, in place."""
    x[np.isnan(x)] = float(value)


@fill_nan.implementation(
    when=dtype("float32", "float64", operand="x") & ndim(1, 2, 3) & importable("bottleneck")
)
def bottleneck_replace(x, value=0.0):
    import bottleneck

    if not x.flags.writeable:  # Bottleneck would write to it all the same
        raise ValueError("assignment destination is read-only")
    bottleneck.replace(x, np.nan, float(value))
