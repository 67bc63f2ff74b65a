"""The NumPy functions that a saved plan may call. None of them reads or writes a file, or calls an argument."""

from __future__ import annotations

from functools import cache
from typing import Any

import numpy as np

import spmd.frontend.numpy.api  # noqa: F401  (registers NumPy's functions)
from spmd.frontend.numpy.api.indexing import at_on_a_copy
from spmd.frontend.numpy.fallback import numpy_name
from spmd.rules.recorder import NUMPY

# Besides these: ufuncs, numpy.linalg, numpy.fft, and the functions whose rules cover only some of their arguments.
_WITHOUT_RULE = """
    angle argpartition array_equal array_equiv asfortranarray atleast_3d block choose convolve corrcoef correlate cov
    cross cumprod cumulative_prod cumulative_sum delete diagflat digitize dsplit dstack ediff1d fix geomspace gradient
    histogram histogram2d histogram_bin_edges histogramdd i0 imag insert interp iscomplex isin isreal ix_ kron lexsort
    linspace logspace median nanargmax nanargmin nancumprod nancumsum nanmax nanmedian nanmin nanpercentile nanprod
    nanquantile nanstd nanvar packbits partition percentile poly polyadd polyder polydiv polyfit polyint polymul polysub
    polyval quantile ravel_multi_index resize rollaxis roots rot90 searchsorted select sinc sort_complex trapezoid
    unpackbits unravel_index unwrap vander
"""


@cache
def callable_functions() -> dict[str, Any]:
    """By the names that their ops have."""
    ufuncs = [x for x in vars(np).values() if isinstance(x, np.ufunc)]
    found = [
        *ufuncs,
        *(getattr(ufunc, method) for ufunc in ufuncs for method in ("reduce", "accumulate", "reduceat", "outer")),
        *map(at_on_a_copy, ufuncs),
        *(function for function in NUMPY if getattr(np, function.__name__, None) is function),
        *(getattr(np, name) for name in _WITHOUT_RULE.split()),
        *(getattr(module, name) for module in (np.linalg, np.fft) for name in module.__all__ if name.islower()),
    ]
    return {numpy_name(function): function for function in found}


def is_callable(function: Any) -> bool:
    """Another library's ufunc may have the name of one of NumPy's."""
    name = numpy_name(function)
    return name in callable_functions() and (name.endswith(".at") or callable_functions()[name] == function)
