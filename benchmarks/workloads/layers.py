"""A fit as a layer: the gradient of a held-out error in the features, as a training loop needs."""

import jax
import jax.numpy as jnp
import numpy as np

import ltk_jax as ltk
from benchmarks.harness import Peer, SelfTimed, Workload

_RATE, _GAMMA, _STEPS = 0.03, 0.1, 200


def _problem() -> tuple[np.ndarray, ...]:
    """Features and targets to fit on, and to hold out: 128 rows of 16."""
    rng = np.random.default_rng(0)
    (F, F_new), slopes = rng.normal(size=(2, 128, 16)), rng.normal(size=16)
    return F, F @ slopes + rng.normal(size=128), F_new, F_new @ slopes


def _gram(xp, A, B):
    return xp.exp(-_RATE * (xp.sum(A**2, axis=1)[:, None] + xp.sum(B**2, axis=1) - 2 * A @ B.T))


def _gradient_through(solve):
    def error(F, y, F_new, y_new):
        return jnp.mean((_gram(jnp, F_new, F) @ solve(_gram(jnp, F, F), y) - y_new) ** 2)

    compiled = jax.jit(jax.grad(error))
    return lambda *arrays: [jax.block_until_ready(compiled(*arrays)) for _ in range(_STEPS)][-1]


_OURS = _gradient_through(lambda K, y: ltk.fit_kernel(K, y, _GAMMA).coef)
_PLAIN = _gradient_through(
    lambda K, y: jnp.linalg.solve(K + _GAMMA * jnp.eye(len(y), dtype=y.dtype), y)
)


def _fit(problem, tol: float, *arrays):
    return _OURS(*arrays)


def _plain(problem, tol: float) -> SelfTimed:
    arrays = jax.device_put([array.astype(np.float32) for array in problem])
    return SelfTimed.of(lambda: _PLAIN(*arrays))


def _error(problem, gradient) -> float:
    """In place of a gap: the relative distance from the gradient's closed form in float64."""
    F, y, F_new, y_new = problem
    K, K_new = _gram(np, F, F), _gram(np, F_new, F)
    shifted = K + _GAMMA * np.eye(len(y))
    c = np.linalg.solve(shifted, y)
    slope = 2 * (K_new @ c - y_new) / len(y_new)
    inner = -np.outer(np.linalg.solve(shifted, slope @ K_new), c) * K
    pulls, rows = np.vstack([inner + inner.T, np.outer(slope, c) * K_new]), np.vstack([F, F_new])
    exact = 2 * _RATE * (pulls.T @ rows - pulls.sum(axis=0)[:, None] * F)
    return float(np.linalg.norm(gradient - exact) / np.linalg.norm(exact))


WORKLOADS = {
    "layer": Workload(
        f"{_STEPS} gradients through `fit_kernel`, 128 rows",
        _problem,
        tuple,
        _fit,
        _error,
        [Peer("jnp.linalg.solve", _plain, uses_jax=True)],
        dtype="float32",
        has_floor=False,
    )
}
