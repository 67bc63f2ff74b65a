"""NumPy's functions on traced values, composed from the ops. Importing this package registers them."""

from spmd.frontend.numpy.api import (
    creation,
    indexing,
    joining,
    linalg,
    products,
    reductions,
    shapes,
    statistics,
    ufuncs,
)

__all__ = ["creation", "indexing", "joining", "linalg", "products", "reductions", "shapes", "statistics", "ufuncs"]
