"""How the estimators of earlier releases read a table, in today's terms."""

import dataclasses
import re
from collections.abc import Mapping
from typing import Any

import numpy as np
import sklearn

from ltk_jax._base.columns import columns_with
from ltk_jax._tables.categories import Categories, Lookup
from ltk_jax._tables.coding import Coding
from ltk_jax._tables.measures import Measures
from ltk_jax._tables.values import TIMES, meanings


@dataclasses.dataclass(frozen=True)
class CodingWithoutFills(Coding):
    """The first release took only numbers, and learned nothing to put in place of one."""

    def __call__(self, *arguments: Any, **options: Any) -> tuple[Any, Any]:
        X, filled = super().__call__(*arguments, **options)
        if (missing := columns_with(np.isnan, X)).any():
            raise ValueError(
                f"Column {self.names[missing.argmax()]!r} has missing values (NaN), and this "
                "model, saved by an earlier release, holds nothing to fill them with. Fill them, "
                "or refit."
            )
        return X, filled


def of_numbers(estimator: Mapping[str, Any]) -> Coding:
    """From the fields of an estimator that was saved without a coding."""
    width, task = estimator["n_features_in_"], estimator.get("task_column")
    names = list(estimator.get("feature_names_in_", (f"x{j}" for j in range(width))))
    source = np.arange(width)
    if task is not None:
        source = np.delete(source, names.index(task) if isinstance(task, str) else task)
    fills = np.full(len(source), np.nan)
    return CodingWithoutFills(tuple(names[j] for j in source), source, fills, {})


def _lookup(texts: list[str]) -> Lookup:
    """Categories were matched by their text alone. Times were written as NumPy gave them."""
    found = Lookup({text: j for j, text in enumerate(texts)}, {})
    for j, text in enumerate(texts):
        times: list[Any] = [text] if re.fullmatch(r"(-?\d+ days?, )?\d+:\d\d:[\d.]+", text) else []
        if re.fullmatch(r"0|-?\d{4,19}", text) and abs(int(text)) < 2**63:
            times = [
                np.array(int(text), f"{kind}8[ns]").astype(f"{kind}8[us]").item() for kind in "mM"
            ]
        found.meanings.update({next(meanings(time)): j for time in times})
    return found


def kinds(coding: Mapping[str, Any]) -> dict[int, Categories | Measures]:
    """From the fields of a coding that holds `OneHotEncoder`s, and takes any time for any other."""
    found: dict[int, Categories | Measures] = {j: Measures(TIMES) for j in coding["times"]}
    for j, encoder in coding["encoders"].items():
        texts, fills = encoder.categories_[0], coding["fills"][coding["source"] == j]
        with sklearn.config_context(transform_output="default"):
            one_hot = encoder.transform(texts[:, None])
        codes = np.vstack([np.eye(one_hot.shape[1])[:, -len(fills) :], fills])
        found[j] = Categories(_lookup(texts.tolist()), one_hot.indices, codes)
    return found
