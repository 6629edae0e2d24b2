"""Kernel ridge regression on any number of rows, in two passes over the leaves.

It is the model of `Ridge`, for the kernel whose remainder is cut to zero between leaves. The first
pass sums the normal equations of the features, and the second gives each leaf its coefficients.
"""

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import jax
import numpy as np

from ltk_jax._leaves import leaf as programs
from ltk_jax._leaves.devices import Team, team
from ltk_jax._leaves.held_out import SAMPLE, HeldOutRows, LeftOut
from ltk_jax._leaves.landmarks import cluster_means
from ltk_jax._leaves.leaf import Leaf
from ltk_jax._leaves.partition import Partition
from ltk_jax._leaves.predictor import LeafFunction, LeafSystem, LeafVariance
from ltk_jax._leaves.rows import ahead, take
from ltk_jax._leaves.split import Split, least_nugget
from ltk_jax.kernels import Kernel

LEAF_SIZE, LANDMARKS = 1024, 512
_KEPT_BYTES = 2**28  # of factors that wait for the second pass. The rest are made again.
_ATTEMPTS, _GROWTH = 4, 16  # of the nugget, where rounding spoils a factor


class LeafFit(NamedTuple):
    """The minimiser of sum_i w_i ||y_i - f(x_i) - B_i a||^2 + gamma ||f||^2.

    Attributes:
        basis_coef: a, (q, k).
        gap: How far `objective` lies above the dual bound at c, as a share of it.
        log_det: That of I + S K S, plus that of B'S (I + S K S)^-1 S B.
        regrouped: The same fit for other `groups` and `n_held_out`, from the second pass alone.
            It keeps the factors alive.
    """

    function: LeafFunction
    basis_coef: np.ndarray
    variance: LeafVariance
    held_out: HeldOutRows
    objective: float
    gap: float
    log_det: float
    regrouped: Any


def fit_leaves(
    kernel: Kernel,
    X: Any,
    y: np.ndarray,
    weight: np.ndarray,
    gamma: float,
    basis: np.ndarray,
    *,
    groups: np.ndarray | None = None,
    leaf_size: int = LEAF_SIZE,
    n_landmarks: int = LANDMARKS,
    n_held_out: int = SAMPLE,
    seed: int = 0,
    report: Callable[[float], Any] = lambda share: None,
) -> LeafFit:
    """The fit, in y's dtype. A row of weight zero is absent.

    The kernel itself is evaluated in float64 if JAX allows that, since close rows need the digits.

    Args:
        kernel: One kernel, with its columns resolved.
        X: The rows, (m, d). Only `X.shape` and `X[rows]` are used, and the fit keeps X itself.
        y, weight, basis: (m, k), (m,) and (m, q).
        groups: Labels (m,), of rows that are held out together.
        seed: It decides the leaves and the landmarks, but not which rows are held out. So the mean
            of fits with several seeds has the mean of their held-out residuals.
        report: It is told the share of the work that is done, after each leaf.
    """
    dtype = jax.dtypes.canonicalize_dtype(y.dtype)
    row_dtype = jax.dtypes.canonicalize_dtype(np.float64)
    kernel, y = jax.tree.map(np.asarray, kernel._cast(row_dtype)), y.astype(dtype, copy=False)
    rows = np.random.default_rng(seed).permutation(np.flatnonzero(weight > 0))
    scale = np.sqrt(weight / gamma).astype(dtype)[:, None]
    with team() as workers:
        partition = Partition.of(kernel, X, rows, leaf_size, n_landmarks, row_dtype)
        landmarks = take(cluster_means(partition, X, rows), slice(None), row_dtype)
        for attempt in range(_ATTEMPTS):
            nugget = least_nugget(dtype) * _GROWTH**attempt
            split = jax.tree.map(np.asarray, Split.of(kernel, landmarks, nugget))
            system = LeafSystem(split, partition, X, scale, basis.astype(dtype, copy=False))
            passes = _Passes(system, y, workers, report)
            if (solution := passes.first()) is not None:
                return passes.second(*solution, float(gamma), weight, groups, n_held_out)
    raise ValueError(
        "The kernel could not be factored on these rows. Look for NaN or infinity in them, and "
        "for a kernel that is not positive semidefinite."
    )


class _Passes:
    """The two loops over this process's leaves, and the factors that the first leaves behind."""

    def __init__(self, system: LeafSystem, y: np.ndarray, workers: Team, report: Any) -> None:
        self.system, self.y, self.workers, self.report = system, y, workers, report
        self.splits, self.kept = workers.copies(system.split), dict[int, Leaf]()
        self.turns, self.depth = workers.turns(len(system.partition.slots)), len(self.splits) + 1

    def _leaves(self, stage: int) -> Iterator[tuple[int, Any, Leaf]]:
        for done, (j, device) in enumerate(self.turns):
            leaf = self.kept.get(j) or self.system.factored(self.splits[device], j)
            if stage == 0 and (done + 1) * sum(x.nbytes for x in leaf) <= _KEPT_BYTES:
                self.kept[j] = leaf
            yield j, device, leaf
            self.report((stage + (done + 1) / len(self.turns)) / 2)

    def first(self) -> tuple[np.ndarray, np.ndarray, float] | None:
        """G, the loadings and the log determinant; or None if a leaf has no factor."""
        system, dtype, eps = self.system, self.y.dtype, np.finfo(self.y.dtype).eps
        width = system.split.width + system.basis.shape[1]
        shapes = (width, width), (width, self.y.shape[1]), ()
        wide = system.split.row_dtype  # Sums over thousands of leaves need its digits.
        totals: Any = self.workers.copies(tuple(np.zeros(shape, wide) for shape in shapes))

        def log_dets() -> Iterator[jax.Array]:
            for j, device, leaf in self._leaves(0):
                totals[device] = programs.accumulated(totals[device], leaf, system.part(self.y, j))
                yield totals[device][2]

        for log_det in ahead(log_dets(), self.depth):
            if not np.isfinite(log_det):
                break
        parts = zip(*jax.tree.map(np.asarray, list(totals.values())), strict=True)
        normal, side, log_det = self.workers.summed([np.sum(x, axis=0) for x in parts])
        penalised = (np.arange(width) < system.split.width).astype(wide)
        for jitter in eps * 4.0 ** np.arange(-1, 9) if np.isfinite(log_det) else ():
            found = programs.solved(normal, side, penalised, wide.type(jitter))
            core, loadings = (np.asarray(x, dtype) for x in found)
            if np.isfinite(loadings).all():
                return core, loadings, float(log_det - 2 * np.log(core.diagonal()).sum())
        return None

    def second(
        self,
        core: np.ndarray,
        loadings: np.ndarray,
        log_det: float,
        gamma: float,
        weight: np.ndarray,
        groups: np.ndarray | None,
        n_held_out: int,
    ) -> LeafFit:
        def regrouped(*sample: Any) -> LeafFit:
            self.report = lambda share: None
            with team():
                return self.second(core, loadings, log_det, gamma, weight, *sample)

        system, split, slots = self.system, self.system.split, self.system.partition.slots
        shared: Any = self.workers.copies((core, loadings))
        left = LeftOut(weight, groups, system.partition, n_held_out)
        left.begin(len(core), core.dtype)

        def results() -> Any:
            for j, device, leaf in self._leaves(1):
                held, y = shared[device], system.part(self.y, j)
                found = programs.finished(self.splits[device], leaf, y, held[1])
                yield j, found, [programs.influences(leaf, held[0], x) for x in left.places(j)]

        pulls, correlations, squares = np.zeros_like(self.y), np.zeros(loadings.shape), np.zeros(())
        expansions = np.zeros((len(slots), len(split.half), pulls.shape[1]), pulls.dtype)
        for j, found, influences in ahead(results(), self.depth):
            pulls[slots[j][slots[j] >= 0]] = found.pulls[slots[j] >= 0]
            expansions[j] = found.expansion
            correlations += found.correlations
            squares += found.squares
            left.add(int(j), influences)
        pulls, expansions, correlations, squares, left.sums = self.workers.summed(
            (pulls, expansions, correlations, squares, left.sums)
        )
        (beta, level), (beta_of_c, totals) = (
            np.split(x, [split.width]) for x in (loadings, correlations)
        )
        objective = squares + np.sum(beta**2)
        excess = np.sum((beta - beta_of_c) ** 2) + 2 * abs(np.vdot(level, totals))
        held = split, system.partition, system.rows, system.scale * pulls, expansions
        return LeafFit(
            LeafFunction(*held, beta[len(split.half) :]),
            level,
            LeafVariance(system, core, gamma),
            left.held_out(pulls, system.scale, gamma),
            float(gamma * objective),
            float(excess / objective) if objective else 0.0,
            log_det,
            regrouped,
        )
