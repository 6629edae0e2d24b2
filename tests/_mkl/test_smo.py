"""Sequential minimal optimisation, which an eager fit of one kernel with kinks takes on a CPU."""

import mkl_reference
import numpy as np
import pytest
from sklearn.svm import SVC

import ltk_jax as ltk
from ltk_jax._mkl import program
from ltk_jax._numerics import scalar_loops
from ltk_jax.losses import EpsilonInsensitive, Hinge, Quantile

slow = pytest.mark.slow
M = 400
GRAMS, Y = mkl_reference.problem(m=M)
K, SIGNS, WEIGHT = GRAMS.mean(axis=0), np.sign(Y), np.arange(M) % 4 / 2
SVM = {"loss": Hinge(), "fit_intercept": True}


@pytest.fixture(autouse=True)
def on_any_jax(monkeypatch):
    monkeypatch.setattr(scalar_loops, "ARE_QUICK", True)


@pytest.fixture
def alone(monkeypatch):
    """The interior point may not step in."""
    monkeypatch.setattr(program, "solve", None)


@pytest.mark.usefixtures("alone")
def test_the_hinge_gives_scikit_learns_support_vectors():
    for gamma in 0.5, 0.1:
        fit, peer = ltk.fit_kernel(K, SIGNS, gamma, **SVM), SVC(C=0.5 / gamma, kernel="precomputed")
        peer.set_params(tol=1e-9).fit(K, SIGNS)
        assert np.array_equal(np.flatnonzero(fit.coef), np.sort(peer.support_))
        np.testing.assert_allclose(fit.predict(K), peer.decision_function(K), atol=1e-3)
    assert ltk.fit_kernel(K, SIGNS, gamma, init=fit, **SVM).n_iter == 0
    with pytest.warns(ltk.ConvergenceWarning, match="MAX_ITER"):
        assert ltk.fit_kernel(K, SIGNS, gamma, max_iter=1, **SVM).n_iter == 1


@slow
@pytest.mark.usefixtures("alone")
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize(
    ("loss", "fit_intercept"),
    [(Hinge(), False), (EpsilonInsensitive(0.2), True), (Quantile(0.8), False)],
)
def test_each_loss_has_a_true_gap_whatever_absent_rows_hold(loss, fit_intercept, dtype):
    options = {"loss": loss, "fit_intercept": fit_intercept, "sample_weight": WEIGHT}
    gram, y = (1024 * K).astype(dtype), mkl_reference.suited(loss, Y).astype(dtype)
    filled = np.where(np.outer(WEIGHT, WEIGHT) > 0, gram, 1e30).astype(dtype)
    fit = ltk.fit_mkl(filled[None], y, 1024, **options)
    assert fit.converged
    assert mkl_reference.recomputed_gap(fit, gram[None], y, 1024, **options) <= fit.gap


@slow
def test_a_badly_conditioned_fit_is_handed_on():
    fit = ltk.fit_mkl(GRAMS[-1:], SIGNS, 1e-5, **SVM)
    assert mkl_reference.recomputed_gap(fit, GRAMS[-1:], SIGNS, 1e-5, **SVM) <= 1e-6


@slow
def test_one_class_and_bad_kernels():
    assert ltk.fit_kernel(K, np.ones(M), 1.0, **SVM).objective == 0
    with pytest.raises(ValueError, match="NaN"):
        ltk.fit_kernel(np.where(K < 0.3, np.nan, K), SIGNS, 1.0, **SVM)
    with pytest.raises(ValueError, match="positive semidefinite"):
        ltk.fit_kernel(K - 0.5 * np.eye(M), SIGNS, 1.0, **SVM)
