"""One round of k-means. The points stay where they are; only sums and counts travel.

spmd check examples/kmeans.py:kmeans --mesh dp=2
"""

import numpy as np


def kmeans(points, centres):
    distances = (centres**2).sum(1) - 2 * points @ centres.T
    nearest = distances.argmin(1)
    sums = np.zeros(centres.shape)
    np.add.at(sums, nearest, points)
    counts = np.bincount(nearest, minlength=len(centres))[:, None]
    return np.where(counts > 0, sums / np.maximum(counts, 1), centres)


def kmeans_args():
    points = np.random.default_rng(0).normal(size=(10_001, 8))
    return [points, points[:5].copy()]


kmeans_layouts = {"points": "dp,_"}
