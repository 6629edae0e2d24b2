"""Derivatives of the kernel fits against finite differences, and the other transforms."""

import chex
import jax
import jax.numpy as jnp
import mkl_reference as reference
import numpy as np
import pytest
from mkl_reference import LOSSES, M

import ltk_jax as ltk

slow = pytest.mark.slow


def along_a_path(name, p, n=reference.N, outputs=(), gamma=0.3, fit_intercept=True):
    """All that a fit returns, as a function of one step in each of its numeric arguments."""
    loss = LOSSES[name]
    grams, y = reference.problem(loss, n=n, outputs=outputs)
    grams = grams + 0.01 * np.eye(M)  # so that a step backwards leaves them definite
    other_grams, other_y = reference.problem(seed=1, n=n, outputs=outputs)
    other_y *= not isinstance(loss, reference.CLASSIFIERS)

    def outcome(step):
        result = ltk.fit_mkl(
            grams + step[0] * other_grams,
            y + step[1] * other_y,
            gamma * (1 + step[2]),
            sample_weight=reference.weights() * (1 + step[3] * np.cos(np.arange(M))),
            loss=jax.tree.map(lambda parameter: parameter + step[4], loss),
            p=p if p in (1, np.inf) else p + step[5],
            fit_intercept=fit_intercept,
            tol=1e-10,
        )
        fields = (result.objective, result.coef, result.intercept, result.weights, result.norms)
        values = jnp.concatenate(
            [jnp.ravel(x) for x in (*fields, result.predict(other_grams[:, :3]))]
        )
        return values, result.converged

    return outcome


def differences(function, size, step=1e-4):
    return np.stack([(function(e) - function(-e)) / (2 * step) for e in step * np.eye(size)], -1)


def assert_close(ours, expected, tolerance=2e-4):
    np.testing.assert_allclose(ours, expected, atol=tolerance * np.abs(expected).max())


CASES = [
    ("square", 1, {}),
    pytest.param("hinge", 1, {}, marks=slow),
    pytest.param("epsilon", 1.5, {"outputs": (2,)}, marks=slow),
    pytest.param("huber", 1, {"fit_intercept": False}, marks=slow),
    pytest.param("logistic", 3, {}, marks=slow),
    pytest.param("squared_hinge", np.inf, {}, marks=slow),
    pytest.param("hinge", 1, {"n": 30}, marks=slow),
    pytest.param("square", 2, {"n": 30, "gamma": 1e-6}, marks=slow),
]


@pytest.mark.parametrize(("name", "p", "options"), CASES)
def test_first_and_second_derivatives_match_finite_differences(name, p, options):
    outcome = along_a_path(name, p, **options)

    @jax.jit
    def derivatives(step):
        def backward(step):
            values, pull, converged = jax.vjp(outcome, step, has_aux=True)
            jacobian = jax.vmap(pull)(jnp.eye(len(values)))[0]
            return (values, jacobian), (values, jacobian, converged)

        return jax.jacfwd(backward, has_aux=True)(step)

    (forward, hessian), (_, reverse, converged) = derivatives(np.zeros(6))
    assert converged
    expected = differences(lambda step: derivatives(step)[1][0], 6)
    assert_close(forward, expected)
    assert_close(reverse, expected)
    assert_close(reverse[0], expected[0], 1e-6)
    expected = differences(lambda step: derivatives(step)[1][1], 6)
    assert_close(hessian, expected)
    assert_close(hessian[0], expected[0])


def test_ridge_has_its_closed_form_hessian_and_feels_a_row_of_zero_weight():
    grams, y = reference.problem()

    def ours(weight):
        result = ltk.fit_kernel(grams[0], y, 0.3, sample_weight=weight)
        return result.objective + result.coef[3]

    def closed_form(weight):
        coef = jnp.linalg.solve(weight[:, None] * grams[0] + 0.3 * np.eye(M), weight * y)
        return 0.3 * y @ coef + coef[3]

    weight = reference.weights()
    assert weight[3] == 0
    assert_close(*(jax.jit(jax.hessian(f))(weight) for f in (ours, closed_form)), 1e-9)


@slow
def test_derivatives_are_finite_where_the_optimum_is_degenerate():
    grams, y = reference.problem(LOSSES["hinge"])
    twice = np.arange(M) // 2

    @jax.jit
    def gradients(grams, y, gamma):
        def total(grams, gamma):
            result = ltk.fit_mkl(grams, y, gamma, loss=LOSSES["hinge"], fit_intercept=True)
            return result.objective + result.norms.sum() + (result.predict(grams) ** 2).sum()

        return jax.grad(total, argnums=(0, 1))(grams, gamma)

    chex.assert_tree_all_finite(gradients(grams[[0, 0, 1, 1, 1]], y, 0.3))
    chex.assert_tree_all_finite(gradients(grams * np.arange(5)[:, None, None], y, 0.3))
    chex.assert_tree_all_finite(gradients(0 * grams, y, 0.3))
    chex.assert_tree_all_finite(gradients(grams, np.ones(M), 0.3))
    chex.assert_tree_all_finite(gradients(grams, y, 1e6))

    # Duplicate rows make c ambiguous, but not the fitted function.
    duplicated = grams[:, twice][:, :, twice]

    def total(gamma):
        result = ltk.fit_mkl(duplicated, y[twice], gamma, **options)
        return result.objective + result.norms.sum() + (result.predict(duplicated) ** 2).sum()

    options = {"loss": LOSSES["hinge"], "fit_intercept": True, "tol": 1e-10}
    expected = differences(lambda step: total(0.3 + step[0]), 1)[0]
    assert_close(gradients(duplicated, y[twice], 0.3)[1], expected, 1e-3)


def test_vmap_equals_a_loop_and_a_bad_member_fails_alone():
    grams, y = reference.problem()
    ys = np.stack([y, -2 * y[::-1], np.where(np.arange(M) == 4, np.nan, y), y, y])
    gammas = np.array([0.01, 3.0, 1.0, -1.0, 1.0])
    stacks = np.stack([grams] * 4 + [grams - 0.9 * np.eye(M)])
    batch = jax.vmap(ltk.fit_mkl)(stacks, ys, gammas)
    Status = ltk.Status
    assert batch.status.tolist() == [0, 0, Status.BAD_INPUT, Status.BAD_INPUT, Status.NOT_PSD]
    assert batch.converged.tolist() == batch.certified.tolist() == [True, True, False, False, False]
    assert np.isnan(batch.coef[2:]).all()
    for i in range(2):
        member = jax.tree.map(lambda x, i=i: x[i], batch)
        chex.assert_trees_all_close(member, ltk.fit_mkl(grams, ys[i], gammas[i]), atol=1e-9)
    with pytest.raises(ValueError, match=r"inside jax\.vmap"):
        batch.predict(grams)


def test_new_values_compile_nothing(caplog):
    def fit(seed, gamma, **options):
        return ltk.fit_mkl(*reference.problem(seed=seed), gamma, fit_intercept=True, **options)

    def traces():
        return sum("tracing" in record.message for record in caplog.records)

    with jax.log_compiles():
        fit(0, 0.1, p=1.5, loss=ltk.losses.Huber(1))
        first = traces()
        fit(1, 2, p=3, loss=ltk.losses.Huber(0.5), tol=1e-8, max_iter=77)
        fit(2, np.float32(0.5), p=2.5, loss=ltk.losses.Huber(2), sample_weight=[1] * M)
    assert traces() == first > 0
