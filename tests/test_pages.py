"""The examples on every page run, and what the page says of their results holds."""

import os
import re
from pathlib import Path

import matplotlib
import numpy as np
import pytest

matplotlib.use("agg")
ROOT = Path(__file__).parents[1]
PAGES = {
    page.stem: "\n".join(examples)
    for page in [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
    if (examples := re.findall(r"```python\n(.*?)```", page.read_text("utf-8"), re.DOTALL))
}


def the_fit_converged(names):
    assert names["fit"].converged


def the_support_is_found(names):
    assert np.flatnonzero(names["fit"].coef).tolist() == list(range(10))
    assert names["path"].converged.all()


def two_features_are_shared(names):
    assert names["fit"].importances[:2].sum() > 0.95


def the_sparse_set_serves_long_vectors(names):
    beta = names["beta"]
    np.testing.assert_allclose(beta[::2], beta[1::2], atol=1e-7)
    assert beta[0] > beta[1000] > 0


CLAIMS = dict.fromkeys(
    ["README", "mkl", "kernels", "large-problems", "devices", "covariates"], the_fit_converged
)
CLAIMS |= {
    "sparse": the_support_is_found,
    "multitask": two_features_are_shared,
    "extending": the_sparse_set_serves_long_vectors,
}


@pytest.mark.slow
@pytest.mark.parametrize("page", sorted({*PAGES, *CLAIMS}))
def test_the_page_runs(page, tmp_path, monkeypatch):
    if page == "datasets" and not os.environ.get("LTK_JAX_DATA"):
        pytest.skip("LTK_JAX_DATA does not name a folder of data")
    monkeypatch.chdir(tmp_path)
    exec(PAGES[page], names := {"__name__": __name__})
    if page in CLAIMS:
        CLAIMS[page](names)
