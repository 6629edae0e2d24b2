"""The default estimators on tables with copies, groups, rare classes, weights and uneven noise.

Each draw has a hidden value for each row: a signal, plus any effect of its group, plus noise. A
regressor is scored by the share of new rows in its 90% interval. A classifier learns whether the
value is high, and is scored by its log loss over that of a logistic regression on the same rows.
"""

import argparse
import functools
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import log_loss

from benchmarks import harness
from ltk_jax import estimators

FAMILIES = "MKL", "ContinuousKernel", "StructuredSparse", "MultiTask"
NEW_ROWS, WIDTH = 3000, 6


class Draw(NamedTuple):
    """Rows to fit and new rows, with the keywords of `fit`. `share` of the values count as high."""

    X: np.ndarray
    y: np.ndarray
    new_X: np.ndarray
    new_y: np.ndarray
    options: dict[str, Any] = {}  # noqa: RUF012
    share: float = 0.5


def _rows(rng, m, noise=lambda X: 1.0):
    X = rng.normal(size=(m, WIDTH))
    return X, X[:, 0] + 0.7 * X[:, 1] + 0.5 * np.sin(2 * X[:, 2]) + noise(X) * rng.normal(size=m)


def independent(rng, m, share=0.5, **noise):
    return Draw(*_rows(rng, m, **noise), *_rows(rng, NEW_ROWS, **noise), share=share)


def copies(rng, m, times, jitter=0.0, numbered=False):
    found = independent(rng, m // times)
    X = found.X.repeat(times, axis=0)
    X += jitter * rng.normal(size=X.shape)
    X[:, -1] = rng.normal(size=len(X)) if numbered else X[:, -1]
    return found._replace(X=X, y=found.y.repeat(times))


def groups(rng, m, size, named, fixed=0, drift=1.0, own_noise=0.3):
    """A group's first `fixed` columns are its own, and the others `drift` about its centre."""

    def some(count, size):
        centres, values = _rows(rng, count)
        changes = drift * rng.normal(size=(count * size, WIDTH)) * (np.arange(WIDTH) >= fixed)
        noise = own_noise * (changes[:, -1] + rng.normal(size=len(changes)))
        return centres.repeat(size, axis=0) + changes, values.repeat(size) + noise

    options = {"groups": np.arange(m // size).repeat(size)} if named else {}
    return Draw(*some(m // size, size), *some(NEW_ROWS, 1), options)


def sites(rng, m, count):
    found, labels = independent(rng, m), np.arange(m) % count
    effects, new_effects = rng.normal(size=count), rng.normal(size=NEW_ROWS)
    found.X[:, -1] = rng.normal(size=count)[labels]
    changes = {"y": found.y + effects[labels], "new_y": found.new_y + new_effects}
    return found._replace(**changes, options={"groups": labels})


def weighted(rng, m):
    weight = np.exp(rng.normal(size=m))
    return independent(rng, m)._replace(options={"sample_weight": weight})


KINDS = {
    "independent rows": independent,
    "3 exact copies": functools.partial(copies, times=3),
    "3 rounded copies": functools.partial(copies, times=3, jitter=1e-4),
    "4 jittered copies": functools.partial(copies, times=4, jitter=0.05),
    "3 numbered copies": functools.partial(copies, times=3, numbered=True),
    "6 exact copies": functools.partial(copies, times=6),
    "visits, named": functools.partial(groups, size=5, named=True, fixed=2, own_noise=0),
    "visits, not named": functools.partial(groups, size=5, named=False, fixed=2, own_noise=0),
    "noisy visits, not named": functools.partial(groups, size=5, named=False, fixed=3),
    "clusters, not named": functools.partial(groups, size=5, named=False, drift=0.15),
    "12 sites, named": functools.partial(sites, count=12),
    "a class of 6%": functools.partial(independent, share=0.06),
    "uneven weights": weighted,
    "uneven noise": functools.partial(independent, noise=lambda X: np.exp(0.7 * X[:, 3])),
}


def score(family: str, draw: Draw) -> dict[str, float]:
    X, y, new_X, new_y, options, share = draw
    model = getattr(estimators, f"{family}Regressor")(progress=False).fit(X, y, **options)
    lower, upper = model.predict_interval(new_X)
    labels, new_labels = (x > np.quantile(new_y, 1 - share) for x in (y, new_y))
    model = getattr(estimators, f"{family}Classifier")(progress=False).fit(X, labels, **options)
    peer = LogisticRegression().fit(X, labels, options.get("sample_weight"))
    ours, theirs = (log_loss(new_labels, x.predict_proba(new_X)) for x in (model, peer))
    return {"covered": np.mean((lower <= new_y) & (new_y <= upper)), "log_loss": ours / theirs}


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.honesty", description=__doc__)
    parser.add_argument("families", nargs="*", default=FAMILIES, help=f"among {FAMILIES}")
    parser.add_argument("--draws", type=int, default=5)
    parser.add_argument("--rows", type=int, default=360)
    parser.add_argument("--output", type=Path, default=harness.RESULTS / "honesty.json")
    options = parser.parse_args()
    scores = pd.DataFrame(
        {"kind": kind, "family": family, "seed": seed}
        | score(family, make(np.random.default_rng([seed, place]), options.rows))
        for family in options.families
        for place, (kind, make) in enumerate(KINDS.items())
        for seed in range(options.draws)
    )
    measures = {"covered": ["mean", "min"], "log_loss": ["mean", "max"]}
    for column in "kind", "family":
        print(scores.groupby(column, sort=False).agg(measures).round(3).to_string())
    harness.write(options.output, {"scores": scores.round(4).to_dict("list")}, [])


if __name__ == "__main__":
    main()
