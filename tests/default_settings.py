"""Every kind of fit once, as users run it: in float32, with no XLA flag and no JAX setting.

    python tests/default_settings.py

The tests set flags to compile quickly, which could hide a fault. The exit status is 1 unless every
fit converges; a hang is for the caller's timeout to catch.
"""

import warnings

import jax
import jax.numpy as jnp
import numpy as np

import ltk_jax as ltk


def main():
    warnings.simplefilter("error", ltk.ConvergenceWarning)
    rng = np.random.default_rng(0)
    X, task = rng.normal(size=(96, 4)).astype("f"), np.arange(96) % 4
    y = np.sin(X[:, 0]) + X[:, 1] + 0.1 * rng.normal(size=96).astype("f")
    grams = ltk.kernels.make_bank(X, ltk.kernels.Gaussian(0.5), views="columns").grams()
    shared = ltk.fit_task_features(X, y, task, 1.0, fit_intercept=True)
    for result in (
        ltk.fit_kernel(grams[0], y, 1.0),
        ltk.fit_mkl(grams, y, 1.0),
        ltk.fit_mkl(grams, np.sign(y), 1.0, loss=ltk.losses.Hinge(), fit_intercept=True),
        ltk.fit_structured_mkl(grams, y, 1.0, ltk.constraints.Wedge()),
        ltk.fit_sparse(X, y, 5.0, fit_intercept=True),
        ltk.fit_sparse_alternating(X, y, 5.0),
        ltk.fit_continuous(ltk.kernels.GaussianFamily.from_data(X), X, y, 1.0),
        shared,
        ltk.fit_task_mixture(X, y, task, 1.0),
        ltk.fit_task_clusters(X, y, task, 1.0, 2),
        ltk.fit_kernel_task_features(grams.sum(axis=0), y, task, 1.0),
        ltk.fit_new_tasks(shared, X, y, task, 1.0),
    ):
        assert result.converged
        assert result.objective.dtype == np.float32
        print(f"{type(result).__name__}: gap {float(result.gap):.1e}", flush=True)

    # Batched factorisations side by side can take every thread of jaxlib 0.10, and never return.
    def slopes(gram, gammas):
        return jax.vmap(jax.grad(lambda x: jnp.sum(ltk.fit_kernel(gram, y, x).coef ** 2)))(gammas)

    three = jax.jit(lambda gammas: [slopes(gram, gammas) for gram in grams[:3]])
    assert np.all(np.array(three(np.geomspace(0.1, 10, 32, dtype="f"))) < 0)


if __name__ == "__main__":
    main()
