"""scikit-learn's own checks, on all eight estimators."""

import pytest
from sklearn.utils.estimator_checks import check_estimator

from ltk_jax import estimators
from ltk_jax._base import padding

# test_estimators.py makes the same comparison at a tolerance that suits the solvers.
_TOO_FINE = dict.fromkeys(
    [f"check_sample_weight_equivalence_on_{kind}_data" for kind in ("dense", "sparse")],
    "It compares predictions to 1e-7, and a fit stops at a relative gap of 1e-6.",
)


@pytest.mark.slow
@pytest.mark.parametrize("name", [x for x in estimators.__all__ if "Survival" not in x])
def test_check_estimator(name, monkeypatch):
    # Wider padding leaves fewer shapes to compile. test_estimators shows that it changes no answer.
    monkeypatch.setattr(padding, "ROW_STEP", 320)
    monkeypatch.setattr(padding, "COLUMN_STEP", 32)
    outcomes = check_estimator(
        getattr(estimators, name)(), expected_failed_checks=_TOO_FINE, on_fail=None, on_skip=None
    )
    failed = {o["check_name"]: repr(o["exception"]) for o in outcomes if o["status"] == "failed"}
    assert not failed
    assert sum(outcome["status"] == "passed" for outcome in outcomes) > 50
