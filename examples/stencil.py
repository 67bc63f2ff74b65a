"""Heat spreading over a plate. Ranks exchange only the rows and columns at their edges.

spmd check examples/stencil.py:heat --mesh x=2,y=2
"""

import numpy as np


def heat(u, rate=0.2):
    new = u.copy()
    new[1:-1, 1:-1] += rate * (u[:-2, 1:-1] + u[2:, 1:-1] + u[1:-1, :-2] + u[1:-1, 2:] - 4 * u[1:-1, 1:-1])
    return new


def heat_args():
    return [np.random.default_rng(0).random((256, 256))]


heat_layouts = {"u": "x,y"}
