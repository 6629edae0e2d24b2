"""From the arguments of the kernel fits to the problem that they describe."""

import math
from typing import Any

import jax
import numpy as np

from ltk_jax._base.inputs import Faults, as_float, cast, cast_scalar, is_traced, screened
from ltk_jax._base.pytrees import pytree, static
from ltk_jax._duality.units import EarlierIntercept, Standard, Units, standard_form
from ltk_jax._mkl.compensated import CompensatedKernels, CompensatedProblem
from ltk_jax._mkl.constrained import UNBOUNDED, constrained, set_faults
from ltk_jax._mkl.problem import MKLProblem
from ltk_jax._mkl.weight_set import Ball, WeightSet
from ltk_jax.constraints._base import Constraint, as_constraint
from ltk_jax.losses import Loss
from ltk_jax.operators import BlockedKernel, LowRankKernels
from ltk_jax.operators._protocol import KernelOperator
from ltk_jax.operators._standard import StandardKernels
from ltk_jax.operators._stored import StoredKernels
from ltk_jax.operators._tiled import TiledKernels

EarlierModel = tuple[Any, Any, EarlierIntercept]  # a result's weights, c and intercept
_BAD_P = "p must be at least 1, since below that the problem is not convex. p=1 is the sparsest."


def as_kernels(grams: Any) -> KernelOperator:
    """The operator for a stack (n, m, m), or the operator that `grams` already is."""
    if isinstance(grams, LowRankKernels):
        features = as_float(grams.features, "features")
        if features.ndim != 3 or features.size == 0:
            raise ValueError(
                f"features must have shape (n, r, m), not {features.shape}: for each kernel, r "
                "features of each of the m rows."
            )
        return LowRankKernels(features)
    if isinstance(grams, KernelOperator):
        return grams
    grams = as_float(grams, "grams")
    shape = grams.shape
    if len(shape) == 3 and shape[1] == shape[2] and grams.size:
        return StoredKernels(grams)
    cure = "If it holds features, make kernels from them with ltk_jax.kernels."
    if len(shape) == 3 and shape[0] == shape[1]:
        cure = "Its kernels seem to lie on the last axis: use np.moveaxis(grams, -1, 0)."
    elif len(shape) == 2 and shape[0] == shape[1]:
        cure = "For a single kernel, use fit_kernel or pass grams[None]."
    raise ValueError(f"grams must be a stack of square kernels, (n, m, m), not {shape}. {cure}")


def as_gram(gram: Any) -> jax.Array:
    """One matrix, (m, m)."""
    gram = as_float(gram, "gram")
    if gram.ndim != 2 or gram.shape[0] != gram.shape[1] or gram.size == 0:
        raise ValueError(
            f"gram must be one square kernel, (m, m), not {gram.shape}. If it holds features, make "
            "a kernel from them with ltk_jax.kernels; for a stack of kernels, use fit_mkl."
        )
    return gram


def as_single_kernel(gram: Any) -> KernelOperator:
    """The operator for one matrix, or the blocked kernel that `gram` already is."""
    return gram if isinstance(gram, BlockedKernel) else StoredKernels(as_gram(gram))


@pytree
class KernelArguments:
    """A call's arguments, with y in standard units. `outputs` is () or (k,)."""

    kernels: KernelOperator
    standard: Standard
    weight_set: WeightSet
    constraint: Constraint | None
    outputs: tuple[int, ...] = static()
    compensated: bool = static(default=False)

    def problem(self) -> tuple[MKLProblem, Units, Faults, Faults]:
        """Inside `jit`: the problem in standard units, its bad values, and if its set is empty."""
        members, risk = self.kernels, self.standard.risk
        if isinstance(members, LowRankKernels) and risk.is_square:
            members = members._for_row_weights(risk.weight[:, 0])
        members = CompensatedKernels(members) if self.compensated else members
        balanced = self.standard.gamma ** (1 if self.standard.units.priced else 0.5)
        kernels = StandardKernels.of(members, risk.weight, balanced)
        _, gamma, units, faults = self.standard.with_features(kernels.unit)
        problem = MKLProblem(kernels, risk, gamma, self.weight_set)
        if self.compensated:
            risk, computed = risk.compensated(), isinstance(self.kernels, TiledKernels)
            problem = CompensatedProblem(kernels, risk, gamma, self.weight_set, computed)
        if self.constraint is None:
            return problem, units, Faults(faults), Faults()
        problem = constrained(problem, self.constraint, units.priced, units.norm)
        bad, empty = set_faults(problem, self.constraint, self.weight_set.n)
        return problem, units, faults | bad, empty

    def warm_start(self, init: Any) -> EarlierModel:
        """The model in an earlier result; or with None, zeros, which are a cold start."""
        (n, m), dtype = self.kernels.shape, self.kernels.dtype
        n = n if self.constraint is None else self.constraint._n_weights(n)
        weights, coef = getattr(init, "weights", np.ones(1)), getattr(init, "dual_coef", ())
        if init is None:
            weights, coef = np.zeros(n), np.zeros((m, *self.outputs))
        if np.shape(weights) != (n,) or np.shape(coef) != (m, *self.outputs):
            raise ValueError(
                f"init must be the result of a fit of the same size: {n} weights, and a dual_coef "
                f"of shape {(m, *self.outputs)}. Leave it as None to start afresh."
            )
        intercept = self.standard.units.earlier_intercept(init, self.outputs)
        return cast(weights, "init", dtype), cast(coef, "init", dtype), intercept


def kernel_arguments(
    kernels: KernelOperator,
    y: Any,
    gamma: Any,
    p: Any,
    constraint: Any,
    loss: Loss,
    sample_weight: Any,
    fit_intercept: bool,
    covariates: Any,
    priced: bool = False,
) -> KernelArguments:
    """Only a fit in a ball, which is not `priced`, may have no constraint."""
    (n, m), dtype = kernels.shape, kernels.dtype
    standard, outputs = standard_form(
        y, m, dtype, gamma, loss, sample_weight, fit_intercept, priced, covariates
    )
    ball, p = Ball.NONE if p is None else Ball.POWER, cast_scalar(1 if p is None else p, "p", dtype)
    if not is_traced(p):
        p = np.asarray(p)
        ball = {1: Ball.SUM, math.inf: Ball.MAX}.get(float(p), ball) if ball is Ball.POWER else ball
    if constraint is not None or priced:
        constraint = as_constraint(constraint, dtype)
        constraint._check_size(n)
    if ball is Ball.NONE and (constraint is None or constraint._is_cone(n)):
        raise ValueError(UNBOUNDED)
    standard = standard._replace(faults=screened(standard.faults | {_BAD_P: ~(p >= 1)}))
    weight_set = WeightSet(p, cast_scalar(0, "price", dtype), n, ball)
    return KernelArguments(kernels, standard, weight_set, constraint, outputs)
