"""The factorisations agree with JAX's own under any transforms, and no batch of them can hang."""

import os
import re
import subprocess
import sys
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import ltk_jax as ltk
from ltk_jax._numerics import linalg

rng = np.random.default_rng(0)
ROOTS, SIDES = rng.normal(size=(3, 4, 6)), rng.normal(size=(3, 4))


def ours(root, side):
    matrix = root @ root.T
    return side @ linalg.cho_solve(linalg.cholesky(matrix), side) + linalg.eigh(matrix)[0][0]


def jaxs(root, side):
    return side @ jnp.linalg.solve(root @ root.T, side) + jnp.linalg.eigh(root @ root.T)[0][0]


@pytest.mark.parametrize(
    "transform",
    [
        lambda f: jax.vmap(jax.grad(f, (0, 1))),
        lambda f: jax.grad(lambda *x: jax.vmap(f)(*x).sum(), (0, 1)),
        lambda f: jax.vmap(jax.vmap(jax.hessian(f), (None, 0)), (0, None)),
    ],
)
def test_transforms_give_what_they_give_in_jax(transform):
    found, expected = (jax.jit(transform(f))(ROOTS, SIDES) for f in (ours, jaxs))
    jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, atol=1e-9), found, expected)


def test_the_package_factors_through_this_module_alone():
    direct = re.compile(r"(jnp|lax|jax\.scipy)\.linalg(?!\.norm\b)")
    sources = Path(ltk.__file__).parent.rglob("*.py")
    found = {x.name for x in sources if direct.search(x.read_text("utf-8"))}
    assert found == {"linalg.py", "stored_programs.py"}  # The second lowers a call, and runs none.


@pytest.mark.slow
def test_three_batched_gradients_in_one_program_return_on_two_cores():
    script = """
import os
if hasattr(os, "sched_setaffinity"):
    os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[:2])
import jax, numpy as np, ltk_jax as ltk
X = np.random.default_rng(0).normal(size=(96, 3)).astype(np.float32)
def slopes(j, gammas):
    gram = ltk.kernels.gaussian(X, X, 1.0 + j)
    return jax.vmap(jax.grad(lambda gamma: ltk.fit_kernel(gram, X[:, j], gamma).coef.sum()))(gammas)
three = jax.jit(lambda gammas: [slopes(j, gammas) for j in range(3)])
for _ in range(20):
    assert np.isfinite(three(np.geomspace(0.1, 10, 32, dtype=np.float32))).all()
"""
    environment = {name: x for name, x in os.environ.items() if name != "XLA_FLAGS"}
    subprocess.run([sys.executable, "-c", script], check=True, timeout=300, env=environment)
