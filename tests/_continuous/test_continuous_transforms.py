"""Continuous fits under `vmap`, `jvp` and `grad`, and in float32."""

import continuous_reference as reference
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from continuous_reference import BLOCKS, FAMILY, GAMMA, M

import ltk_jax as ltk
from ltk_jax.kernels import Family, GaussianFamily

slow = pytest.mark.slow


def outputs_of(make_family, loss, new):
    """The objective and some predictions, as a function of everything that they depend on."""

    def outputs(y, gamma, X, weight, upper):
        y = np.sign(reference.problem()[1]) if isinstance(loss, ltk.losses.Hinge) else y
        options = {"loss": loss, "sample_weight": weight, "fit_intercept": True, "tol": 1e-13}
        result = ltk.fit_continuous(make_family(upper), X, y, gamma, **options)
        return jnp.append(result.objective, result.predict(new))

    return outputs


def two_rates(upper):
    return GaussianFamily(0.01, upper, BLOCKS)


def arguments(d=3, gamma=0.5):
    X, y = reference.problem(d=d)
    return y, np.float64(gamma), X, np.linspace(0.5, 2, M), np.float64(3)


def moved(point, direction, step):
    return tuple(x + step * v for x, v in zip(point, direction, strict=True))


def directions(point):
    """A random direction in each argument alone."""
    rng = np.random.default_rng(0)
    for chosen in range(len(point)):
        yield tuple((i == chosen) * rng.normal(size=np.shape(x)) for i, x in enumerate(point))


@pytest.mark.parametrize(
    ("make_family", "loss", "d", "step", "rtol"),
    [
        pytest.param(two_rates, ltk.losses.Square(), 3, 1e-4, 1e-4, id="square"),
        pytest.param(two_rates, ltk.losses.Hinge(), 3, 1e-4, 1e-4, id="hinge", marks=slow),
        pytest.param(
            lambda upper: Family(reference.gaussian, [0.01, 0.01], upper),
            *(ltk.losses.Huber(0.2), 3, 1e-4, 1e-4),
            id="own-huber",
            marks=slow,
        ),
        pytest.param(
            lambda upper: GaussianFamily(0.02, upper / 30, "columns"),
            *(ltk.losses.Square(), 18, 1e-3, 2e-3),
            id="many",
            marks=slow,
        ),
    ],
)
def test_derivatives_match_finite_differences(make_family, loss, d, step, rtol):
    point, outputs = arguments(d), outputs_of(make_family, loss, reference.problem(9, 5, d)[0])
    along = jax.jit(lambda point, direction: jax.jvp(outputs, point, direction))
    for direction in directions(point):
        above, below = (along(moved(point, direction, h), direction)[0] for h in (step, -step))
        expected = (above - below) / (2 * step)
        atol = rtol * np.abs(expected).max() + 1e-9
        np.testing.assert_allclose(along(point, direction)[1], expected, rtol=0, atol=atol)


@slow
def test_reverse_mode_and_second_derivatives():
    outputs = outputs_of(two_rates, ltk.losses.Square(), reference.problem(9, 5)[0])
    both = jax.value_and_grad(lambda *point: jnp.sum(outputs(*point)), range(5))
    along, point, step = jax.jit(lambda *pair: jax.jvp(both, *pair)), arguments(), 1e-4
    for direction in directions(point):
        (_, gradient), change = along(point, direction)
        above, below = (along(moved(point, direction, h), direction)[0] for h in (step, -step))
        slope = sum(np.vdot(part, v) for part, v in zip(gradient, direction, strict=True))
        np.testing.assert_allclose(slope, (above[0] - below[0]) / (2 * step), rtol=1e-4)
        for ours, high, low in zip(change[1], above[1], below[1], strict=True):
            expected = (high - low) / (2 * step)
            np.testing.assert_allclose(ours, expected, atol=1e-3 * np.abs(expected).max())


@slow
@pytest.mark.parametrize("family", [FAMILY, Family(reference.gaussian, [0.01, 0.01], 30)])
def test_fits_batch_over_keys_targets_and_gamma(family):
    X, y = reference.problem(outputs=(4,))
    keys, gammas = jax.random.split(jax.random.key(0), 4), np.array([1e-4, GAMMA, 2, -1])

    def fit(key, y, gamma):
        return ltk.fit_continuous(family, X, y, gamma, key=key)

    batch = jax.vmap(fit)(keys, y.T, gammas)
    assert batch.status.tolist() == [0, 0, 0, ltk.Status.BAD_INPUT]
    predictions = jax.vmap(lambda result: result.predict(X))(batch)
    for i in range(3):
        alone = ltk.fit_continuous(FAMILY, X, y[:, i], gammas[i])
        np.testing.assert_allclose(batch.objective[i], alone.objective, rtol=1e-6)
        np.testing.assert_allclose(predictions[i], alone.predict(X), atol=1e-3)
    assert np.all(np.isnan(predictions[3]))


@slow
@pytest.mark.parametrize("family", [FAMILY, GaussianFamily(0.01, 30, "columns")])
def test_float32_claims_only_what_it_can_prove(family):
    for seed, gamma in enumerate(np.geomspace(1e-4, 100, 7)):
        X, y = (array.astype(np.float32) for array in reference.problem(seed))
        result = ltk.fit_continuous(family, X, y, gamma)
        assert result.converged
        assert {result.coef.dtype, result.params.dtype, result.gap.dtype} == {X.dtype}
        apart = reference.distances(X, blocks=BLOCKS if family is FAMILY else range(3))
        kernel = reference.mixture(result, apart)
        c = np.linalg.solve(kernel + gamma * np.eye(M), y)
        np.testing.assert_allclose(result.objective, gamma * c @ y, rtol=1e-3)
        forms = reference.grams(apart, reference.grid(0.01, 30, len(apart), 15)) @ c @ c
        assert forms.max() - c @ kernel @ c <= 2e-3 * c @ y
        if family is FAMILY:
            loose = ltk.fit_continuous(family, X, y, gamma, tol=0.2)
            assert loose.certified
            assert gamma > 1 or not result.certified
            for fit in (loose, result) if result.certified else (loose,):
                c = np.asarray(fit.coef, float)
                top = reference.highest_form(apart, c, 0.01, 30)
                assert fit.lower_bound <= gamma * (2 * c @ y - gamma * c @ c - top)
