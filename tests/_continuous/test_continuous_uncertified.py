"""Families whose search is local: the user's own, and those with many rates."""

import continuous_reference as reference
import jax
import numpy as np
import pytest
from continuous_reference import FAMILY, GAMMA

import ltk_jax as ltk
from benchmarks import continuous_dimensions
from ltk_jax.kernels import Family, GaussianFamily


def own(lower=0.01, upper=30.0):
    return Family(reference.three_rates, np.broadcast_to(lower, 3), upper)


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(2))
def test_twenty_keys_agree_with_each_other_and_with_a_scan(seed):
    X, y = reference.problem(seed)
    results = [ltk.fit_continuous(own(), X, y, GAMMA, key=jax.random.key(k)) for k in range(20)]
    objectives = np.array([result.objective for result in results])
    assert objectives.max() <= objectives.min() * (1 + 1e-6)
    assert all(result.converged and not result.certified for result in results)

    apart, c = reference.distances(X, blocks=range(3)), np.asarray(results[0].coef)
    forms = reference.grams(apart, reference.grid(0.01, 30, 3, 20)) @ c @ c
    assert forms.max() <= c @ reference.mixture(results[0], apart) @ c * (1 + 1e-5)


def test_the_same_key_gives_the_same_result():
    X, y = reference.problem()
    new, old, other = (
        ltk.fit_continuous(own(), X, y, GAMMA, key=key)
        for key in (jax.random.key(5), jax.random.PRNGKey(5), jax.random.key(6))
    )
    jax.tree.map(np.testing.assert_array_equal, new, old)
    assert np.any(new.coef != other.coef)


@pytest.mark.parametrize(
    ("family", "message"),
    [
        (own(lower=[0.01, 0.01, -1]), "kernel is NaN or infinite for some omega"),
        (own(lower=[-1, 0.01, 0.01], upper=[-0.5, 1, 1]), "not symmetric and positive"),
        (own(lower=40), "bounds are reversed"),
    ],
)
def test_a_bad_function_is_named(family, message):
    with pytest.raises(ValueError, match=message):
        ltk.fit_continuous(family, *reference.problem(), GAMMA)


@pytest.mark.slow
def test_a_users_gaussian_reaches_the_certified_optimum():
    family = Family(reference.gaussian, [0.01, 0.01], 30)
    for seed, gamma in enumerate(np.geomspace(1e-6, 10, 15)):
        X, y = reference.problem(seed)
        found, proved = (ltk.fit_continuous(kind, X, y, gamma) for kind in (family, FAMILY))
        assert proved.lower_bound <= found.objective <= proved.objective * (1 + 1e-6)


@pytest.mark.slow
def test_keys_agree_on_three_rates_with_a_peak_on_a_face():
    for seed, gamma in [(1, 1e-4), (3, 0.05), (4, 1e-4), (6, 0.05)]:
        X, y = reference.problem(seed, m=40)
        family, keys = GaussianFamily.from_data(X, "columns"), map(jax.random.key, range(20))
        objectives = [ltk.fit_continuous(family, X, y, gamma, key=key).objective for key in keys]
        assert max(objectives) <= min(objectives) * (1 + 1e-6)


@pytest.mark.slow
@pytest.mark.parametrize(("rates", "seeds"), [(6, (4, 7, 11)), (10, (0, 3, 5))])
def test_keys_agree_where_the_last_peak_draws_few_starts(rates, seeds):
    for seed in seeds:
        (X, y), gamma = reference.problem(seed, m=40, d=rates), (0.05, 1e-4)[seed % 2]
        family, keys = GaussianFamily.from_data(X, "columns"), map(jax.random.key, range(20))
        objectives = [ltk.fit_continuous(family, X, y, gamma, key=key).objective for key in keys]
        assert max(objectives) <= min(objectives) * (1 + 1e-6)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::ltk_jax.ConvergenceWarning")
def test_three_inputs_are_found_among_fifty():
    X, y = continuous_dimensions.three_of_fifty(0, 300)
    result = continuous_dimensions.select_inputs(X, y)
    new, truth = continuous_dimensions.three_of_fifty(1000, 2000)
    assert np.mean((result.predict(new) - truth) ** 2) < 0.02 * np.var(truth)
    rates, relevant = np.asarray(result.weights @ result.params), continuous_dimensions.RELEVANT
    assert rates[list(relevant)].min() > 3 * np.delete(rates, relevant).max()
    assert not result.certified
