"""Random programs on sharded arrays, compared with NumPy. Each seed gives two.

One has views, writes and extreme values, and its ops are run at random points. The other is a loop of stencils whose
bounds stay or move.

python tests/random_lazy.py FIRST_SEED COUNT [STENCILS_EVERY]
"""

import sys
import warnings

import numpy as np
import random_effects
from random_draws import random_layout, random_mesh

import spmd
from spmd.rules.draw import Draw


def stencils(seed, arrays, rounds):
    """Whole numbers, so that every order of summing gives the same."""
    shape = arrays[0].shape
    for turn in range(rounds):
        d = Draw(seed)
        moves, grows = turn * d.integer(0, 1), turn * d.integer(0, 1)
        for statement in range(d.integer(1, 2)):
            sizes = [d.choice([1, n, n, n - 1, n - 2, (n // 2 + grows) % n + 1]) for n in shape]
            dropped = [size == 1 and d.choice([False, True]) for size in sizes]

            def window(d=d, sizes=sizes, dropped=dropped, moves=moves):
                index = []
                for size, n, is_dropped in zip(sizes, shape, dropped):
                    step = d.choice([1, 1, 1, 1, -1, 2]) if 2 * size <= n else d.choice([1, 1, 1, 1, 1, -1])
                    start = (d.integer(0, 50) + moves) % (n - (size - 1) * abs(step))
                    picked = range(start, start + size * abs(step), abs(step))[:: np.sign(step)]
                    stop = picked[-1] + step if picked[-1] + step >= 0 else None
                    index.append(start if is_dropped else slice(picked[0], stop, step))
                return d.choice(arrays)[(*index, ...)]

            # Each statement has lines of its own, so that the two make one piece.
            if statement == 0:
                first = window() - 2 * window()
                window()[...] = np.minimum(first, window()) % 7 if d.integer(0, 2) else window()
            else:
                target = window()
                target += np.abs(window()) % 5 + first.max()
    return first


def check_stencils(seed):
    d = Draw(seed)
    mesh, shape = random_mesh(d), d.choice([(9,), (8, 5), (7, 6), (3, 4, 5)] * 6 + [(40, 37)])
    plain = [d.ints(shape, -9, 9).astype(d.choice([float, int])) for _ in range(2)]
    plain[1] = plain[1].astype(plain[0].dtype)
    sharded, rounds = [spmd.asarray(x, mesh, random_layout(d, mesh, shape, ())) for x in plain], d.choice([1, 1, 5])
    found, wanted = ([stencils(seed + 1, arrays, rounds), *arrays] for arrays in (sharded, plain))
    for x, y in zip(found, wanted):
        np.testing.assert_array_equal(np.asarray(x), y, strict=True)


if __name__ == "__main__":
    first, count, every, *_ = *map(int, sys.argv[1:]), 1
    failures = refused = 0
    warnings.simplefilter("ignore")
    for seed in range(first, first + count):
        try:
            refused += not random_effects.check_lazily(seed)
            if not seed % every:
                check_stencils(seed)
        except Exception as error:
            failures += 1
            print(f"seed {seed}: {type(error).__name__}: {str(error)[:300]}", flush=True)
    print(f"{count} programs and {count // every} loops, {failures} differences, {refused} refused")
    sys.exit(failures > 0 or refused > count / 50)
