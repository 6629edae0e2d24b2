"""From the arguments of the kernel fits to the `Problem` that they describe."""

import math
from typing import Any

import numpy as np

from ltk_jax._base.inputs import Faults, as_float, cast, cast_scalar, is_traced
from ltk_jax._duality.arguments import gamma_faults
from ltk_jax._duality.risk import make_risk
from ltk_jax._mkl.constrained import UNBOUNDED
from ltk_jax._mkl.problem import Model, Problem
from ltk_jax._mkl.weight_set import Ball, WeightSet
from ltk_jax.constraints._base import Constraint, as_constraint
from ltk_jax.losses import Loss
from ltk_jax.operators import LowRankKernels
from ltk_jax.operators._protocol import KernelOperator
from ltk_jax.operators._stored import StoredKernels


def as_kernels(grams: Any, name: str = "grams") -> KernelOperator:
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
    grams = as_float(grams, name)
    shape = grams.shape
    if len(shape) == 3 and shape[1] == shape[2] and grams.size:
        return StoredKernels(grams)
    cure = "If it holds features, make kernels from them with ltk_jax.kernels."
    if len(shape) == 3 and shape[0] == shape[1]:
        cure = "Its kernels seem to lie on the last axis: use np.moveaxis(grams, -1, 0)."
    elif len(shape) == 2 and shape[0] == shape[1]:
        cure = "For a single kernel, use fit_kernel or pass grams[None]."
    raise ValueError(f"{name} must be a stack of square kernels, (n, m, m), not {shape}. {cure}")


def as_single_kernel(gram: Any) -> KernelOperator:
    """The operator for one matrix (m, m)."""
    gram = as_float(gram, "gram")
    if gram.ndim != 2 or gram.shape[0] != gram.shape[1] or gram.size == 0:
        raise ValueError(
            f"gram must be one square kernel, (m, m), not {gram.shape}. If it holds features, make "
            "a kernel from them with ltk_jax.kernels; for a stack of kernels, use fit_mkl."
        )
    return StoredKernels(gram[None])


def make_problem(
    kernels: KernelOperator,
    y: Any,
    gamma: Any,
    p: Any,
    loss: Loss,
    sample_weight: Any,
    fit_intercept: bool,
) -> tuple[Problem, tuple[int, ...]]:
    """The problem, and the shape of y's outputs: () or (k,)."""
    (n, m), dtype = kernels.shape, kernels.dtype
    risk, outputs = make_risk(y, m, dtype, loss, sample_weight, fit_intercept)
    ball, p = Ball.NONE if p is None else Ball.POWER, cast_scalar(1 if p is None else p, "p", dtype)
    if ball is Ball.POWER and not is_traced(p):
        ball = {1: Ball.SUM, math.inf: Ball.MAX}.get(float(p), ball)
    weight_set = WeightSet(p, cast_scalar(0, "price", dtype), n, ball)
    return Problem(kernels, risk, cast_scalar(gamma, "gamma", dtype), weight_set), outputs


def checked_constraint(constraint: Any, problem: Problem, is_priced: bool) -> Constraint | None:
    """The argument `constraint`, if it suits the problem. Only a fit in a ball may have none."""
    n = problem.weight_set.n
    if constraint is not None or is_priced:
        constraint = as_constraint(constraint, problem.kernels.dtype)
        constraint._check_size(n)
    if problem.weight_set.ball is Ball.NONE and (constraint is None or constraint._is_cone(n)):
        raise ValueError(UNBOUNDED)
    return constraint


def problem_faults(problem: Problem) -> Faults:
    """What is wrong with everything but the kernels."""
    message = (
        "p must be at least 1, since below that the problem is not convex. p=1 is the sparsest."
    )
    return Faults(
        {
            **problem.risk.faults(),
            **gamma_faults(problem.gamma),
            message: ~(problem.weight_set.p >= 1),
        }
    )


def warm_model(
    init: Any, problem: Problem, outputs: tuple[int, ...], constraint: Constraint | None = None
) -> Model | None:
    """The starting point in an earlier result, if there is one."""
    if init is None:
        return None
    (n, m), dtype = problem.kernels.shape, problem.kernels.dtype
    n = n if constraint is None else constraint._n_weights(n)
    weights = getattr(init, "weights", np.ones(1))
    coef = getattr(init, "dual_coef", ())
    if np.shape(weights) != (n,) or np.shape(coef) != (m, *outputs):
        raise ValueError(
            f"init must be the result of a fit of the same size: {n} weights, and a dual_coef of "
            f"shape {(m, *outputs)}. Leave it as None to start afresh."
        )
    weights, coef, intercept = (cast(x, "init", dtype) for x in (weights, coef, init.intercept))
    return Model(weights, coef.reshape(m, -1), intercept.reshape(-1))
