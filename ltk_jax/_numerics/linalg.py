"""Every factorisation and triangular solve that the library makes. Leading axes are a batch.

Before jaxlib 0.12, a batched LAPACK call holds one of XLA's CPU threads while it waits for the
others, so as many such calls at once as there are cores never return. Any call may be batched by
the caller's `vmap`. So on those versions each goes through a primitive that, on a CPU, turns a
batch into a loop, under any stack of transforms.
"""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import jaxlib
from jax import lax
from jax.extend.core import Primitive, jaxpr_as_fun
from jax.interpreters import ad, batching, mlir

_BATCHES_CAN_DEADLOCK = tuple(map(int, jaxlib.__version__.split(".")[:2])) < (0, 12)

_unbatched = Primitive("unbatched_lapack")
_unbatched.multiple_results = True


def _bind(function: Callable[..., Any], *operands: Any) -> Any:
    """`function(*operands)`, in which LAPACK factors or inverts nothing but the first operand."""
    jaxpr, shapes = jax.make_jaxpr(function, return_shape=True)(*operands)
    return jax.tree.unflatten(jax.tree.structure(shapes), _unbatched.bind(*operands, jaxpr=jaxpr))


def _evaluate(*operands: Any, jaxpr: Any) -> Any:
    return jaxpr_as_fun(jaxpr)(*operands)


def _with_some(operands: Any, chosen: list[bool], values: Any) -> list[Any]:
    rest = iter(values)
    return [next(rest) if replace else x for x, replace in zip(operands, chosen, strict=True)]


def _batch(operands: Any, axes: Any, jaxpr: Any) -> Any:
    together, mapped = jax.vmap(jaxpr_as_fun(jaxpr), tuple(axes)), [a is not None for a in axes]

    def in_turn(*operands: Any) -> Any:
        batch = [
            jnp.moveaxis(x, a, 0) for x, a in zip(operands, axes, strict=True) if a is not None
        ]
        return lax.map(
            lambda one: _unbatched.bind(*_with_some(operands, mapped, one), jaxpr=jaxpr), batch
        )

    if mapped[0]:
        results = lax.platform_dependent(*operands, cpu=in_turn, default=together)
    else:  # JAX gives one matrix all the right-hand sides in one call.
        results = _bind(together, *operands)
    return results, [0] * len(results)


def _jvp(primals: Any, tangents: Any, jaxpr: Any) -> Any:
    n, moving = len(primals), [not isinstance(t, ad.Zero) for t in tangents]

    def push(*both: Any) -> Any:
        chosen = tuple(x for x, moves in zip(both[:n], moving, strict=True) if moves)
        return jax.jvp(
            lambda *x: _evaluate(*_with_some(both[:n], moving, x), jaxpr=jaxpr), chosen, both[n:]
        )[1]

    changes = (t for t in tangents if not isinstance(t, ad.Zero))
    return _unbatched.bind(*primals, jaxpr=jaxpr), _bind(push, *primals, *changes)


def _transpose(cotangents: Any, *operands: Any, jaxpr: Any) -> Any:
    linear = [ad.is_undefined_primal(x) for x in operands]
    known = [x for x in operands if not ad.is_undefined_primal(x)]

    def pull(*both: Any) -> Any:
        fixed = _with_some(operands, [not x for x in linear], both)
        zeros = [jnp.zeros(x.aval.shape, x.aval.dtype) for x in fixed if ad.is_undefined_primal(x)]
        back = jax.vjp(lambda *x: _evaluate(*_with_some(fixed, linear, x), jaxpr=jaxpr), *zeros)[1]
        return back(list(both[len(known) :]))

    pulled = _bind(pull, *known, *map(ad.instantiate_zeros, cotangents))
    return _with_some([None] * len(operands), linear, pulled)


_unbatched.def_impl(_evaluate)
_unbatched.def_abstract_eval(lambda *_, jaxpr: jaxpr.out_avals)
mlir.register_lowering(_unbatched, mlir.lower_fun(_evaluate, multiple_results=True))
batching.primitive_batchers[_unbatched] = _batch
ad.primitive_jvps[_unbatched] = _jvp
ad.primitive_transposes[_unbatched] = _transpose


def _call(
    function: Callable[..., Any], matrix: jax.Array, *others: jax.Array, **options: Any
) -> Any:
    function = functools.partial(function, **options)
    if not _BATCHES_CAN_DEADLOCK:
        return function(matrix, *others)
    if matrix.ndim == 2:
        return _bind(function, matrix, *others)
    if len(matrix) == 1:
        one = _call(function, *(x[0] for x in (matrix, *others)))
        return jax.tree.map(lambda x: x[None], one)
    return jax.vmap(functools.partial(_call, function))(matrix, *others)


def cholesky(matrix: jax.Array) -> jax.Array:
    """The lower factor, from the lower triangle; NaN unless the matrix is positive definite.

    LAPACK reads by columns, so passing a symmetric matrix's transpose saves a copy.
    """
    return _call(lax.linalg.cholesky, matrix, symmetrize_input=False)


def solve_triangular(
    triangle: jax.Array, rhs: jax.Array, trans: int = 0, lower: bool = True
) -> jax.Array:
    """As in SciPy, but the triangle is the lower one by default."""
    return _call(jax.scipy.linalg.solve_triangular, triangle, rhs, trans=trans, lower=lower)


def cho_solve(lower: jax.Array, rhs: jax.Array) -> jax.Array:
    """(L L')^-1 rhs, for the lower factor L."""
    return _call(lambda lower, rhs: jax.scipy.linalg.cho_solve((lower, True), rhs), lower, rhs)


def lstsq(matrix: jax.Array, rhs: jax.Array) -> jax.Array:
    """The least-squares solution of least norm."""
    return _call(lambda matrix, rhs: jnp.linalg.lstsq(matrix, rhs)[0], matrix, rhs)


# These take what their namesakes in `jnp.linalg` take, with the options by keyword.
eigh = functools.partial(_call, jnp.linalg.eigh)
eigvalsh = functools.partial(_call, jnp.linalg.eigvalsh)
pinv = functools.partial(_call, jnp.linalg.pinv)
qr = functools.partial(_call, jnp.linalg.qr)
solve = functools.partial(_call, jnp.linalg.solve)
svd = functools.partial(_call, jnp.linalg.svd)
