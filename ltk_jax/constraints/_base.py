"""What a set must say about itself, and the general methods that follow from that."""

import dataclasses
import functools
from typing import Any, NamedTuple, dataclass_transform

import jax
import jax.numpy as jnp
import numpy as np

from ltk_jax._base.frozen import Frozen
from ltk_jax._base.inputs import Faults, _as_real, cast, cast_leaves, not_finite, private_copy
from ltk_jax._base.pytrees import static
from ltk_jax._numerics.inequalities import Inequalities, best_in_box, sum_upward
from ltk_jax._numerics.separable import is_empty, maximise_linear, minimise

EMPTY = "The set is empty: no lambda >= 0 meets all its inequalities. Relax or drop some."


class Step(NamedTuple):
    """The minimiser and the minimum of sum_j (squares_j / (lambda_j + shift) + lambda_j) / 2."""

    weights: jax.Array
    value: jax.Array
    converged: jax.Array | bool = True


def _is_static(field: dataclasses.Field) -> bool:
    return field.metadata.get("static") or field.type in (int, bool, str, "int", "bool", "str")


@dataclass_transform(frozen_default=True, field_specifiers=(static, dataclasses.field))
class Constraint:
    """A polyhedron Lambda = {lambda >= 0 : A lambda >= b}. Subclass it to add a set.

    A subclass declares its parameters as annotated fields and implements `inequalities`. It
    becomes an immutable dataclass and a pytree. Fields annotated `int`, `bool` or `str`, or
    marked `= static()`, are structure; the others are numbers that JAX traces.

    Example:
        >>> import numpy as np
        >>> from ltk_jax import constraints, penalty
        >>> class Decay(constraints.Constraint):
        ...     rate: float
        ...     def inequalities(self, n):  # rate * lambda_j >= lambda_{j+1}
        ...         return self.rate * np.eye(n - 1, n) - np.eye(n - 1, n, 1), None
        >>> print(f"{penalty.omega([4.0, -2.0, 0.5], Decay(0.5)):.4f}")
        6.5000
    """

    def __init_subclass__(cls) -> None:
        if "inequalities" in vars(cls) and cls.__module__.rpartition(".")[0] != __package__:
            for parent in cls.__mro__[1:]:
                if parent is not Constraint and parent.__module__.startswith(f"{__package__}."):
                    raise TypeError(
                        f"{cls.__name__} would inherit the formulas of {parent.__name__}, which "
                        "ignore its inequalities. Subclass Constraint instead."
                    )
        dataclasses.dataclass(frozen=True, eq=False, init="__init__" not in vars(cls))(cls)
        fields = dataclasses.fields(cls)  # type: ignore[arg-type]
        fixed = [field.name for field in fields if _is_static(field)]
        traced = [field.name for field in fields if not _is_static(field)]

        def flatten(self: Constraint) -> tuple[list[Any], Frozen]:
            state = vars(self)
            if "_structure" not in state:
                state["_structure"] = Frozen(*(state[name] for name in fixed))
            return [state[name] for name in traced], state["_structure"]

        def unflatten(structure: Frozen, leaves: Any) -> Constraint:
            self = object.__new__(cls)  # The leaves may be placeholders, so no constructor runs.
            vars(self).update(zip(fixed + traced, (*structure.values, *leaves), strict=True))
            vars(self)["_structure"] = structure
            return self

        jax.tree_util.register_pytree_node(cls, flatten, unflatten)

    def __post_init__(self) -> None:
        """Make each list or table of numbers one leaf."""
        for field in dataclasses.fields(self):  # type: ignore[arg-type]
            value = getattr(self, field.name)
            if _is_static(field) or any(isinstance(v, Constraint) for v in _items(value)):
                continue
            if isinstance(value, list | tuple | range | np.ndarray) or hasattr(value, "to_numpy"):
                vars(self)[field.name] = private_copy(_as_real(value, field.name))

    def inequalities(self, n: int) -> tuple[Any, Any]:
        """Return (A, b) for vectors of length n, with b = None for the cone A lambda >= 0.

        A is an array of shape (rows, n), a SciPy sparse matrix, or `(values, (rows, columns))`
        with NumPy indices, which is sparse and lets the values depend on traced fields. b is one
        number or one for each row. Raise ValueError here if n does not suit the set.
        """
        raise NotImplementedError(
            f"{type(self).__name__} does not state inequalities(n) on its weights alone."
        )

    # The rest is for the library's solvers. `n` counts coordinates; arrays have one entry per
    # weight. A set overrides what it knows a closed form for.

    def _check_size(self, n: int) -> None:
        """Raise ValueError unless the set suits n coordinates."""
        jax.eval_shape(lambda self: self._inequalities(n, jnp.result_type(float)), self)

    def _is_cone(self, n: int) -> bool:
        """Whether Lambda is a cone whatever its numeric parameters are."""
        return self.inequalities(n)[1] is None

    @property
    def _has_fast_prox(self) -> bool:
        """Whether `_step` is exact and cheap enough to call in every iteration of a solver."""
        return False

    @property
    def _is_separable(self) -> bool:
        """Whether no rule links two weights, so that `_step` takes a shift for each."""
        return False

    def _weight_index(self, n: int) -> np.ndarray | None:
        """Each coordinate's weight, or None if each has its own."""
        return None

    def _n_weights(self, n: int) -> int:
        index = self._weight_index(n)
        return n if index is None else int(index.max()) + 1

    def _pool(self, terms: jax.Array) -> jax.Array:
        """From one term per coordinate to their sum for each weight."""
        index = self._weight_index(len(terms))
        if index is None:
            return terms
        return jax.ops.segment_sum(terms, index, self._n_weights(len(terms)))

    def _spread(self, weights: jax.Array, n: int) -> jax.Array:
        """From one value per weight to one per coordinate."""
        index = self._weight_index(n)
        return weights if index is None else weights[index]

    def _inequalities(self, n: int, dtype: Any) -> Inequalities:
        """Lambda, over the weights and any auxiliary variables."""
        return _read(type(self).__name__, self.inequalities(n), n, dtype)

    def _faults(self, n: int, dtype: Any) -> Faults:
        """Bad values among the parameters."""
        region = self._inequalities(n, dtype)
        message = f"The inequalities of {type(self).__name__} contain NaN or inf: make them finite."
        return Faults({message: not_finite(region.values) | not_finite(region.rhs)})

    def _is_empty(self, n: int, dtype: Any, normalised: bool = False) -> jax.Array:
        """Whether Lambda is empty, or has no point with sum lambda <= 1 if `normalised`."""
        if self._is_cone(n):
            return jnp.asarray(False)
        region = self._inequalities(n, dtype)
        return is_empty(region.normalised() if normalised else region)

    def _step(self, squares: jax.Array, shift: jax.Array | None, unit: Any = 1.0) -> Step:
        """The lambda-step over Lambda / unit. No shift gives Omega; a shift gives its prox."""
        region = self._over_weights(squares).in_units_of(unit)
        cost = jnp.full_like(squares, 0.5)
        x, value, _, converged = minimise(region, cost, squares, 0.0 if shift is None else shift)
        return Step(x[: len(squares)], value, converged)

    def _best_mean(self, scores: jax.Array) -> tuple[jax.Array, jax.Array | bool]:
        """For a cone, the differentiable max of scores'lambda with sum lambda <= 1; converged."""
        found = maximise_linear(self._over_weights(scores).normalised(), scores)
        return found.value, found.converged

    def _support(self, scores: jax.Array, normalised: bool) -> jax.Array:
        """A rigorous bound on scores'lambda over Lambda, with sum lambda <= 1 if `normalised`.

        It may be inf if not `normalised`. It has no derivative.
        """
        self, scores = jax.lax.stop_gradient((self, scores))
        region = self._over_weights(scores)
        if normalised:
            multipliers = maximise_linear(region.normalised(), scores).multipliers[:-1]
            return region.bound(scores, multipliers, normalised=True)
        # An unbounded weight needs a price that is negative beyond doubt, so aim a little high.
        margin = jnp.finfo(scores.dtype).eps ** 0.6 * jnp.max(jnp.abs(scores))
        multipliers = maximise_linear(region, scores + margin).multipliers
        attempts = [region.bound(scores, y, False) for y in (multipliers, 0 * region.rhs)]
        return functools.reduce(jnp.fmin, attempts)

    def _surplus(self, scores: jax.Array, n: int) -> tuple[jax.Array, jax.Array]:
        """A share t <= 1 that makes the sup of sum_j lambda_j (t scores_j - 1) finite, and a bound.

        It is finite once no direction in which Lambda is unbounded has a mean score above 1.
        """
        if self._is_cone(n):
            return 1 / jnp.maximum(self._support(scores, True), 1), jnp.zeros((), scores.dtype)
        self, scores = jax.lax.stop_gradient((self, scores))
        region, eps = self._over_weights(scores), jnp.finfo(scores.dtype).eps
        rays = dataclasses.replace(region, rhs=0 * region.rhs).normalised()
        share = 1 / jnp.maximum(maximise_linear(rays, scores).value * (1 + eps**0.6), 1)
        multipliers = maximise_linear(region, share * scores - 1).multipliers
        # Whatever their errors, shrinking the multipliers with the scores makes the bound finite.
        prices, _ = region.relax(share * scores, multipliers)
        unbounded = region.upper[: len(scores)] == jnp.inf
        repair = 1 / jnp.max(prices * (1 + 8 * eps), where=unbounded, initial=1)
        prices, constant = region.relax(repair * share * scores, repair * multipliers)
        rest = best_in_box(jnp.where(unbounded, 0, prices - 1), region.upper[: len(scores)])
        return repair * share, sum_upward(jnp.append(rest, constant))

    def _over_weights(self, per_weight: jax.Array) -> Inequalities:
        """`_inequalities`, sized by an array with one entry per weight."""
        return self._inequalities(len(per_weight), per_weight.dtype)


def as_constraint(constraint: Any, dtype: Any) -> Constraint:
    """The argument `constraint`, with its numbers in `dtype`."""
    if not isinstance(constraint, Constraint):
        raise ValueError(
            f"constraint must be a set such as ltk.constraints.Wedge(), not {constraint!r}."
        )
    return cast_leaves(constraint, f"Each number in {type(constraint).__name__}", dtype)


def require_cone(constraint: Constraint, n: int, who: str) -> None:
    """Raise ValueError, naming the function or option `who`, unless the set is a cone."""
    if not constraint._is_cone(n):
        raise ValueError(
            f"{who} needs a cone, and this {type(constraint).__name__} is not a cone, so its "
            "Omega is no norm. Use a set with no bounds, budget or b."
        )


def _items(value: Any) -> Any:
    return value[:1] if isinstance(value, list | tuple) else ()


def _read(owner: str, stated: Any, n: int, dtype: Any) -> Inequalities:
    """Check what `Constraint.inequalities` returned, and give it the solvers' form."""
    if not (isinstance(stated, tuple) and len(stated) == 2):
        raise ValueError(f"{owner}.inequalities must return (A, b), with b = None for a cone.")
    matrix, b = stated
    rhs = jnp.asarray(cast(0 if b is None else b, "b", dtype))
    if hasattr(matrix, "tocoo"):
        matrix = matrix.tocoo()
        values, rows, columns, shape = matrix.data, matrix.row, matrix.col, matrix.shape
    elif isinstance(matrix, tuple) and len(matrix) == 2 and np.ndim(matrix[1]) == 2:
        values, (rows, columns) = matrix[0], np.asarray(matrix[1], int)
        shape = (len(rhs) if rhs.ndim else rows.max(initial=-1) + 1, n)
        if np.any((rows < 0) | (rows >= shape[0]) | (columns < 0) | (columns >= n)):
            raise ValueError(f"{owner} has an index out of range for an A of shape {shape}.")
    else:
        matrix = cast(matrix, "A", dtype)
        if (shape := matrix.shape) and len(shape) == 2:
            known = isinstance(matrix, np.ndarray)  # Traced entries cannot be seen to be zero.
            rows, columns = np.nonzero(matrix if known else np.ones(shape, bool))
            values = matrix[rows, columns] if known else matrix.ravel()
    if len(shape) != 2 or shape[1] != n:
        raise ValueError(
            f"{owner} needs an A of shape (rows, {n}), as the data has {n} coordinates, "
            f"but its shape is {shape}."
        )
    values = cast(values, "A", dtype)
    if values.shape != rows.shape:
        raise ValueError(f"{owner} has {len(rows)} places for values of shape {values.shape}.")
    if rhs.shape not in ((), shape[:1]):
        raise ValueError(f"{owner} has {shape[0]} rows in A, but b has shape {rhs.shape}.")
    rhs, upper = jnp.broadcast_to(rhs, shape[:1]), jnp.full(n, jnp.inf, dtype)
    return Inequalities.from_entries(values, rows, columns, rhs, upper)
