"""A fit whose leaves are shared out. Run as `leaf_jobs.py [PORT RANK]`; it prints JSON."""

import json
import sys

import jax
import numpy as np

from ltk_jax._leaves.fit import fit_leaves
from ltk_jax.kernels import Linear, Matern

rng = np.random.default_rng(0)
X, NEW = rng.normal(size=(90, 3)), rng.normal(size=(40, 3))
Y, WEIGHT = np.c_[np.sin(2 * X[:, 0]), X[:, 1] * X[:, 2]], (np.arange(90) + 1) % 9 / 4
KERNEL, GAMMA = Matern(0.7) + 2.0 * Linear(), 0.3


def design(rows):
    return np.c_[np.ones(len(rows)), rows[:, 0] ** 2]


def fitted(X=X, y=Y, weight=WEIGHT, **options):
    options = {"leaf_size": 16, "n_landmarks": 8} | options
    return fit_leaves(KERNEL, X, y, weight, GAMMA, design(X), **options)


def numbers(fit):
    parts = fit.function(NEW), fit.basis_coef, fit.held_out.residuals, fit.objective, fit.log_det
    return np.concatenate([np.ravel(x) for x in parts]).tolist()


if __name__ == "__main__":
    jax.config.update("jax_enable_x64", True)
    jax.config.update("jax_num_cpu_devices", 2)
    if len(sys.argv) > 1:
        address = f"127.0.0.1:{sys.argv[1]}"
        jax.distributed.initialize(address, 2, int(sys.argv[2]), coordinator_bind_address=address)
    shares = []
    with jax.set_mesh(jax.make_mesh((jax.device_count(),), ("leaves",))):
        fit = fitted(groups=np.arange(90) % 7, report=shares.append)
        print(json.dumps({"numbers": numbers(fit), "leaves": len(shares) // 2}))
