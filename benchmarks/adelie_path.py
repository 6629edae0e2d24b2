"""adelie's path, as a script for an interpreter of its own, since adelie needs NumPy 1.

    python adelie_path.py problem.npz answer.npz

It times itself, and gives the better of one and two threads.
"""

import sys
import time

import numpy as np


def main(source: str, target: str) -> None:
    import adelie

    given = np.load(source)
    X, y, size = np.asfortranarray(given["X"]), given["y"], int(given["group_size"])
    starts, runs = np.arange(0, X.shape[1], size), []
    for threads in (1, 2, 1, 2):
        start = time.perf_counter()
        state = adelie.grpnet(
            X,
            adelie.glm.gaussian(y),
            groups=starts,
            penalty=np.ones(len(starts)),
            lmda_path=given["gammas"] / (2 * len(y)),
            intercept=False,
            tol=float(given["tol"]),
            early_exit=False,
            progress_bar=False,
            n_threads=threads,
        )
        runs.append(time.perf_counter() - start)
    np.savez(target, seconds=min(runs), coefs=state.betas.toarray())


if __name__ == "__main__":
    main(*sys.argv[1:])
