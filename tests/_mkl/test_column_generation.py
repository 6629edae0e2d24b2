"""Fits on more kernels than a working set holds, against gaps recomputed in NumPy and CVXPY."""

import cvxpy as cp
import jax
import mkl_reference as reference
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import ltk_jax as ltk
from benchmarks import mkl
from ltk_jax._mkl import column_generation, program
from ltk_jax.operators._stored import StoredKernels

M, N = 32, 600
slow = pytest.mark.slow


@pytest.fixture(autouse=True)
def programs(monkeypatch):
    """For each program that a fit runs, whether it worked in rounds. Small stacks do too."""
    ran, compiled = [], program._program
    monkeypatch.setattr(column_generation, "_LARGE", 0)
    monkeypatch.setattr(
        program, "_program", lambda *x, **y: ran.append(y["in_rounds"]) or compiled(*x, **y)
    )
    return ran


def many_kernels(seed, hinge):
    """Gaussians on single columns; for an odd seed, each comes many times."""
    rng = np.random.default_rng(seed)
    X = rng.normal(size=(30, M))
    rates = rng.choice([0.3, 3], N) if seed % 2 else np.exp(rng.uniform(-4, 3, N))
    columns = X[rng.integers(30, size=N)]
    grams = np.exp(-rates[:, None, None] * (columns[:, :, None] - columns[:, None]) ** 2)
    y = np.sin(2 * X[0]) + X[1] + 0.3 * rng.normal(size=M)
    return mkl.Problem(grams, np.sign(y) if hinge else y, 10 ** rng.uniform(-3, 2), hinge)


def solved(problem, **options):
    options |= mkl.options_of(problem)
    return ltk.fit_mkl(problem.grams, problem.y, problem.gamma, **options)


@pytest.mark.parametrize("hinge", [pytest.param(False, marks=slow), True])
def test_the_gap_covers_every_kernel_from_cold_and_warm_starts(hinge, programs):
    @settings(max_examples=12)
    @given(st.integers(0, 10**6))
    def holds(seed):
        problem = many_kernels(seed, hinge)
        for result in solved(problem), solved(problem, init=solved(many_kernels(seed + 1, hinge))):
            assert result.converged
            assert -1e-12 <= mkl.gap(problem, result) <= result.gap + 1e-10
            forms = problem.grams @ result.coef @ result.coef
            np.testing.assert_allclose(result.norms, result.weights * np.sqrt(forms), atol=1e-8)

    holds()
    assert np.mean(programs) > 2 / 3  # A start on very many copies skips the rounds.


@pytest.mark.parametrize(
    ("max_iter", "hinge"),
    [(steps, True) for steps in (0, 1, 2, 3, 5, 8, 12)]
    + [pytest.param(steps, False, marks=slow) for steps in (0, 1, 2, 3, 5, 8)],
)
def test_a_fit_that_is_cut_short_has_a_true_bound_and_can_go_on(max_iter, hinge):
    problem = many_kernels(2, hinge)
    with pytest.warns(ltk.ConvergenceWarning, match="MAX_ITER"):
        short = solved(problem, max_iter=max_iter)
    whole = solved(problem, init=short)
    assert short.n_iter == max_iter
    assert whole.converged
    assert short.lower_bound <= whole.objective <= short.objective
    fitted = short.weights @ (problem.grams @ short.coef)
    objective = mkl.objective(problem, short.coef, fitted, short.intercept)
    np.testing.assert_allclose(short.objective, objective, rtol=1e-9)


@pytest.mark.parametrize(("value", "message"), [(np.nan, "NaN"), (-1.0, "semidefinite")])
def test_a_bad_kernel_outside_the_working_set_is_refused(value, message):
    problem = many_kernels(2, hinge=True)
    unread = np.flatnonzero(~column_generation.working_set.first_kernels(N))[0]
    problem.grams[unread, 20, 20] = value
    with pytest.raises(ValueError, match=message):
        solved(problem)


@slow
def test_more_kernels_in_use_than_the_set_holds(programs):
    """Each row has a kernel of its own, so the fit shrinks every y by gamma / 2."""
    rng = np.random.default_rng(0)
    grams, y = np.eye(170)[:, :, None] * np.eye(170), rng.uniform(1, 2, 170)
    result = ltk.fit_structured_mkl(grams, y, 0.5, ltk.constraints.Orthant())
    np.testing.assert_allclose(result.norms, y - 0.25, atol=1e-4)
    assert programs == [True, False]


@slow
@pytest.mark.parametrize("gamma", [0.3, 1e3])
def test_priced_weights_reach_cvxpys_optimum(gamma, programs):
    rng = np.random.default_rng(1)
    X, y = rng.normal(size=(M, N)), rng.normal(size=M)
    grams, orthant = X.T[:, :, None] * X.T[:, None], ltk.constraints.Orthant()
    beta = cp.Variable(N)
    best = reference.minimise(cp.sum_squares(y - X @ beta) + gamma * cp.norm1(beta))
    result = ltk.fit_structured_mkl(grams, y, gamma, orthant)
    assert programs[0]
    assert float(result.objective) == pytest.approx(best, rel=2e-6)
    assert result.lower_bound <= best * (1 + 1e-7)
    assert np.count_nonzero(result.weights) <= (M if gamma < 1 else 0)


@slow
def test_rounds_read_the_stack_a_few_times_and_agree_with_a_traced_fit(monkeypatch):
    problem, reads, apply = many_kernels(2, hinge=True), [], StoredKernels.apply

    def counted(self, coef, live=None):
        jax.debug.callback(reads.append, N if live is None else live.sum())
        return apply(self, coef, live)

    traced = jax.jit(lambda: solved(problem))()
    monkeypatch.setattr(StoredKernels, "apply", counted)
    jax.clear_caches()
    result = jax.block_until_ready(solved(problem))
    jax.clear_caches()
    assert 1 <= sum(count == N for count in reads) <= 6 < result.n_iter
    assert reads[-1] < N  # The last scan is near the one before.
    np.testing.assert_allclose(result.objective, traced.objective, rtol=2e-6)


@slow
def test_tiled_kernels_in_rounds_give_the_stored_fit():
    X = np.random.default_rng(0).normal(size=(M, 20))
    y, options = np.sign(X[:, 0] * X[:, 1] + X[:, 2]), {"loss": ltk.losses.Hinge()}
    bank = ltk.kernels.make_bank(
        X, ltk.kernels.Gaussian(np.geomspace(0.03, 9, 10)), views="columns"
    )
    tiled, stored = (
        ltk.fit_mkl(K, y, 0.3, **options) for K in (ltk.operators.tiled(bank), bank.grams())
    )
    assert tiled.converged
    np.testing.assert_allclose(tiled.objective, stored.objective, rtol=2e-6)
