"""Origins, units, absent rows and refusals: none may change a task fit's answer, or hide."""

import jax
import numpy as np
import pytest
import task_reference as reference
from hypothesis import given
from hypothesis import strategies as st
from task_reference import MODELS, D, M, T

import ltk_jax as ltk

pytestmark = pytest.mark.lengthy

slow = pytest.mark.slow
WEIGHT = reference.weights()
OPTIONS = {"sample_weight": WEIGHT, "fit_intercept": True}
# On this grid, every offset below is exact in float32.
X, Y, TASK = reference.problem()
X, Y = np.round(8 * X) / 8, np.round(8 * Y) / 8
ABSENT = WEIGHT == 0


@pytest.mark.parametrize(
    "name", ["full", *(pytest.param(x, marks=slow) for x in ("pair", "stack"))]
)
def test_float32_gives_the_optimum_whatever_the_origins_units_and_fill_values(name):
    model = MODELS[name]
    truth = reference.optimum(X, Y, TASK, 0.5, model.penalty, **OPTIONS)
    plain = model.fit(X.astype("f"), Y, TASK, 0.5, **OPTIONS)

    @given(st.integers(0, 10**6), st.sampled_from([-66, 0, 40]), st.sampled_from([-50, 0, 50]))
    def check(seed, y_power, x_power):
        rng, u, v = np.random.default_rng(seed), 2.0**y_power, 2.0**x_power
        y = u * (Y + rng.choice([0, 2000, -1e6], T)[TASK])
        rows = v * (X + rng.choice([0, 2000, 1e6], (T, D))[TASK])
        y[ABSENT], rows[ABSENT] = rng.choice([-9999 * u, 1e30]), rng.choice([0, 1e30])
        if abs(y_power - x_power) > 90:  # The coefficients themselves would not fit in float32.
            return
        data = rows.astype("f"), y.astype("f"), TASK, 0.5 * v**2
        result = model.fit(*data, **OPTIONS)
        assert result.converged
        assert result.certified
        np.testing.assert_allclose(np.float64(result.coef) * v / u, plain.coef, atol=0.02)
        if y_power == x_power == 0:
            assert result.lower_bound <= truth <= result.objective * (1 + 1e-6)
            bound = model.lower_bound(*data, result.dual_coef, **OPTIONS)
            assert truth * (1 - 1.1e-3) <= bound <= truth

    check()


def test_origins_come_off_before_integers_are_narrowed_to_float32():
    rows, y = (8 * X).astype(int), (8 * Y).astype(int)
    with jax.enable_x64(False):
        plain = ltk.fit_task_features(rows, y, TASK, 32.0, **OPTIONS)
        moved = ltk.fit_task_features(rows + 1_700_000_000, y + 10**9, TASK, 32.0, **OPTIONS)
    assert moved.n_iter == plain.n_iter
    np.testing.assert_allclose(moved.coef, plain.coef, atol=1e-4)
    np.testing.assert_allclose(moved.objective, plain.objective, rtol=1e-5)


def test_a_constant_added_to_y_moves_every_intercept_even_of_a_task_with_no_rows():
    plain, moved = (ltk.fit_task_features(X, Y + b, TASK, 0.5, **OPTIONS) for b in (0, 50))
    np.testing.assert_allclose(moved.intercept, plain.intercept + 50, atol=1e-9)


def test_a_gram_matrix_is_checked_in_full_but_for_its_absent_rows():
    gram = np.array(ltk.kernels.gaussian(X, X, 0.05))
    plain = ltk.fit_kernel_task_features(gram, Y, TASK, 0.5, **OPTIONS)
    gram[ABSENT], gram[:, ABSENT] = 1e20, -5
    filled = ltk.fit_kernel_task_features(gram, Y, TASK, 0.5, **OPTIONS)
    np.testing.assert_allclose(filled.coef, plain.coef, atol=1e-9)
    assert not filled.coef[:, ABSENT].any()
    gram[[M - 1, M - 2], [M - 2, M - 1]] += 0.3
    with pytest.raises(ValueError, match="not symmetric and positive semidefinite"):
        ltk.fit_kernel_task_features(gram, Y, TASK, 0.5, **OPTIONS)


def test_a_refused_bound_has_no_derivative():
    def bound(y, gamma):
        return ltk.dual.task_features_lower_bound(X, y, TASK, gamma, Y)

    assert all(np.isnan(x).all() for x in jax.jit(jax.grad(bound, (0, 1)))(Y, -1.0))
