"""The fitted model of the kernel estimators: an expansion in a learned kernel, plus Z a + b."""

import dataclasses
from collections.abc import Callable, Iterator
from typing import Any, Protocol, Self

import numpy as np

from ltk_jax._selection.held_out import SAMPLE_ROWS
from ltk_jax._selection.holdout import Holdout
from ltk_jax._selection.training import Rows, Training
from ltk_jax._selection.variance import ProcessVariance, StackSample
from ltk_jax._tables.covariates import CovariateColumns

RowFunction = Callable[[np.ndarray], Any]
# Importances are measured on between these many rows: as many as this many operations pay for.
_FEWEST_SHUFFLED, MOST_SHUFFLED, _SHUFFLING_WORK = 16, 256, 2e10
_MOST_COLUMNS, _GROUPS = 1024, 256


class KernelExpansion(Protocol):
    """f(x) = sum_i c_i K(x, x_i), on coded rows."""

    @property
    def size(self) -> int:
        """The number of its terms."""

    def parts(self, X: np.ndarray) -> Iterator[tuple[int, np.ndarray]]:
        """Parts of f, each after its view. All prediction goes through here."""

    def to(self, Z: np.ndarray) -> RowFunction:
        """From a batch of rows to K with Z, of which there is a round number."""

    def diagonal(self, X: np.ndarray) -> Any:
        """K(x, x) for a batch of rows."""


@dataclasses.dataclass(frozen=True)
class KernelPredictor:
    """f + Z a + b.

    Attributes:
        covariate_coef: a, (q,) or (q, k), or None.
        typical_rows: Some training rows, to measure importances on.
        process, stack: What gives the variance; and for precomputed kernels, what it reads.
    """

    f: Any
    covariates: CovariateColumns
    covariate_coef: np.ndarray | None
    intercept: Any
    typical_rows: np.ndarray | None
    process: ProcessVariance | None = None
    stack: StackSample | None = None

    def __call__(self, rows: Rows) -> np.ndarray:
        values = self.level(rows.X)
        for _, part in self.f.parts(rows.X):
            values += part
        return values

    def level(self, X: np.ndarray) -> np.ndarray:
        """Z a + b."""
        values = np.zeros((len(X), *np.shape(self.intercept))) + self.intercept
        if (Z := self.covariates(X)) is None:
            return values
        return values + (Z @ self.covariate_coef).reshape(values.shape)  # type: ignore[operator]

    def columns(self, width: int) -> np.ndarray:
        return np.arange(width)

    def variance(self, rows: Rows) -> np.ndarray:
        if self.process is None:
            return np.zeros(len(rows.X))
        X = self.stack.read(rows.X) if self.stack else rows.X
        return self.process(self.stack or self.f, self.covariates.design, X)

    def covariance(self, rows: Rows) -> np.ndarray:
        if rows.X.ndim == 3:
            raise ValueError(
                "A covariance needs the new rows' kernel with each other, which a precomputed "
                "stack lacks. Pass that to ltk_jax.posterior, with learned_kernel and alpha_."
            )
        if self.process is None:
            return np.zeros((len(rows.X),) * 2)
        return self.process.covariance(self.f, self.covariates.design, rows.X)

    def prior_variance(self) -> float:
        return self.process.prior(self.stack or self.f) if self.process else np.inf

    def with_variance(
        self, training: Training, holdout: Holdout, gamma: float, known: Any = None
    ) -> tuple[Self, Any]:
        """And the variance at the rows of its sample, when they are held out; elsewhere NaN.

        A closed form for the held-out values has `known` that, given all the rows.
        """
        is_stack, found = training.X.ndim == 3, np.full(len(training.y), np.nan)
        rows = np.sort(holdout.sample(SAMPLE_ROWS // (1 + is_stack)))  # A stack's Gram is kept.
        stack, X = None, training.X[rows[: 0 if is_stack else None]]
        if is_stack:
            stack, X = StackSample.of(training.X, rows, np.atleast_2d(self.f.weights).mean(axis=0))
        process = ProcessVariance(X, holdout.weight[rows], gamma)
        if known is not None and len(rows) == np.count_nonzero(holdout.weight):
            found[rows] = process.relative(known[rows])
        else:
            given = stack or self.f, self.covariates.design, holdout.take(rows)
            found[rows] = process.held_out(*given)
        return dataclasses.replace(self, process=process, stack=stack), found

    def importances(self, coding: Any) -> np.ndarray | None:
        """It takes a prediction for each column, so it waits until it is asked for."""
        if self.typical_rows is None:
            return None
        source, d = coding.source, coding.source[-1] + 1
        count = _SHUFFLING_WORK / (d * len(source) * min(self.f.size, 2048))
        rows = self.typical_rows[: max(_FEWEST_SHUFFLED, int(count))]
        others, step = np.roll(rows, 1, axis=0), max(1, MOST_SHUFFLED // len(rows))
        before, changes = self(Rows(rows)), np.zeros(d)

        def measure(groups: list[np.ndarray]) -> None:
            for some in (groups[start : start + step] for start in range(0, len(groups), step)):
                shuffled = np.vstack([np.where(np.isin(source, x), others, rows) for x in some])
                after = self(Rows(shuffled)).reshape(len(some), *before.shape)
                for group, values in zip(some, after, strict=True):
                    changes[group] = np.sum((values - before) ** 2) / len(group)

        # A very wide table is shuffled in groups, of which the heaviest are split again and again.
        measure(groups := np.array_split(np.arange(d), d if d <= _MOST_COLUMNS else _GROUPS))
        for _ in range(int(np.ceil(np.log2(len(groups[0])) / 2))):
            groups = sorted((x for x in groups if len(x) > 1), key=lambda x: -changes[x].sum())
            heaviest, groups = groups[: _GROUPS // 8], groups[_GROUPS // 8 :]
            parts = [x for group in heaviest for x in np.array_split(group, min(4, len(group)))]
            measure(parts)
            groups += parts
        return np.where(changes > 1e-20 * np.sum((before - self.intercept) ** 2), changes, 0)
