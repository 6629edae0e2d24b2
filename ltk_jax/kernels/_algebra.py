"""Kernels that are made of others: sums, products and multiples."""

import functools
import operator
from collections.abc import Callable, Sequence
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from ltk_jax._base.arrays import root
from ltk_jax._base.inputs import cast_scalar
from ltk_jax._base.pytrees import pytree
from ltk_jax.kernels._kernel import Kernel, Waves, require_single, shown
from ltk_jax.kernels._kinds import Linear, Polynomial
from ltk_jax.kernels._measures import RowPairs
from ltk_jax.kernels._transforms import AtPositions, OnColumns, Wrapper, with_positions_as_leaves

# This many terms of one form, each on its own columns, are summed by a loop.
_LOOPED_TERMS = 3


def _bracketed(kernel: Kernel) -> str:
    return f"({kernel})" if isinstance(kernel, Sum) else str(kernel)


@pytree
class _Combination(Kernel):
    kernels: tuple[Kernel, ...]

    @classmethod
    def _of(cls, *operands: Any) -> Self:
        for operand in operands:
            require_single(operand, f"A {cls.__name__.lower()}")
        return cls(tuple(k for x in operands for k in (x.kernels if type(x) is cls else [x])))

    def _children(self) -> tuple[Kernel, ...]:
        if not isinstance(self.kernels, list | tuple) or not self.kernels:
            raise ValueError(f"kernels must list at least one kernel, not be {self.kernels!r}.")
        return self.kernels

    def _map_children(self, function: Callable[[Kernel], Kernel]) -> Self:
        for kernel in self._children():
            require_single(kernel, f"A {type(self).__name__.lower()}")
        return self._replace(kernels=tuple(map(function, self.kernels)))

    def _frequencies(self, key: jax.Array, rank: int, row: jax.Array) -> Any:
        keys = jax.random.split(key, len(self.kernels))
        return [x._frequencies(key, rank, row) for x, key in zip(self.kernels, keys, strict=True)]

    def _each_waves(self, frequencies: Any, pairs: RowPairs) -> Any:
        """The amplitudes of all its kernels, and their angles."""
        waves = (x._waves(w, pairs) for x, w in zip(self.kernels, frequencies, strict=True))
        return zip(*waves, strict=True)


@pytree
class Sum(_Combination):
    """`a + b`: the sum of `kernels`. Terms on the same columns share their distances.

    >>> from ltk_jax.kernels import Gaussian, Linear
    >>> (Gaussian(1) + Linear())([[2.0]]).tolist()
    [[5.0]]
    """

    _needs_brackets = True

    def _measured(self, pairs: RowPairs) -> jax.Array:
        grams, linear = [], []
        for terms in _by_form(self.kernels):
            if len(terms) >= _LOOPED_TERMS:
                grams.append(_looped_sum(terms, pairs))
                continue
            for term in terms:
                # One product serves all the linear terms, though not with exact symmetry.
                if pairs.roughly and pairs.Z is not None and (found := term._factors(pairs)):
                    linear.append((term, found))
                else:
                    grams.append(term._gram(pairs))
        if len(linear) == 1:
            grams.append(linear[0][0]._gram(pairs))
        elif linear:
            left, right = map(jnp.hstack, zip(*(found for _, found in linear), strict=True))
            grams.append(left @ right.T)
        return functools.reduce(operator.add, grams)

    def _terms(self) -> list[Kernel]:
        return [term for kernel in self.kernels for term in kernel._terms()]

    def _frequencies(self, key: jax.Array, rank: int, row: jax.Array) -> Any:
        # Each feature serves one term, and the terms have even shares of them.
        first, second, third = jax.random.split(key, 3)
        order = jax.random.permutation(first, rank) + jax.random.randint(second, (), 0, 2**20)
        owners = (order[:, None] % len(self.kernels)).astype(row.dtype)
        return owners, super()._frequencies(third, rank, row)

    def _waves(self, frequencies: Any, pairs: RowPairs) -> Waves:
        owners, n = frequencies[0], len(self.kernels)
        amplitudes, angles = (
            sum(jnp.where(owners == j, value, 0) for j, value in enumerate(values))
            for values in self._each_waves(frequencies[1], pairs)
        )
        return n**0.5 * amplitudes, jnp.asarray(angles)

    def _labels(self) -> list[str]:
        return [" + ".join(map(str, self.kernels))]


def _by_form(terms: tuple[Kernel, ...]) -> list[list[Kernel]]:
    """The terms in groups, within which they differ only in their columns and their numbers."""
    forms: dict[Any, list[Kernel]] = {}
    for place, term in enumerate(terms):
        has_columns = any(isinstance(node, OnColumns | AtPositions) for node in term._nodes())
        leaves, structure = jax.tree.flatten(term := with_positions_as_leaves(term))
        form = (structure, *map(jnp.shape, leaves)) if has_columns else place
        forms.setdefault(form, []).append(term)
    return list(forms.values())


def _looped_sum(terms: list[Kernel], pairs: RowPairs) -> jax.Array:
    """A loop over terms of one form keeps the program, and reverse mode's memory, small."""

    @functools.partial(jax.checkpoint, prevent_cse=False)
    def add(total: jax.Array, term: Kernel) -> tuple[jax.Array, None]:
        return total + term._gram(pairs.afresh()), None

    stacked = jax.tree.map(lambda *leaves: jnp.stack(leaves), *terms)
    return lax.scan(add, jnp.zeros(pairs.shape, pairs.X.dtype), stacked)[0]


@pytree
class Product(_Combination):
    """`a * b`: the product of `kernels`, entry by entry.

    >>> from ltk_jax.kernels import Linear
    >>> (Linear().on(0) * Linear().on(1))([[2.0, 3.0]]).tolist()
    [[36.0]]
    """

    _needs_brackets = True

    def _measured(self, pairs: RowPairs) -> jax.Array:
        return functools.reduce(operator.mul, (kernel._gram(pairs) for kernel in self.kernels))

    def _waves(self, frequencies: Any, pairs: RowPairs) -> Waves:
        amplitudes, angles = self._each_waves(frequencies, pairs)
        return functools.reduce(operator.mul, amplitudes), functools.reduce(operator.add, angles)

    def _labels(self) -> list[str]:
        return [" * ".join(map(_bracketed, self.kernels))]


@pytree
class Scaled(Wrapper):
    """`variance * kernel`, for one number `variance` of at least 0.

    >>> from ltk_jax.kernels import Gaussian
    >>> (3.0 * Gaussian(1)).diagonal([[0.0], [7.0]]).tolist()
    [3.0, 3.0]
    """

    variance: Any

    _positive = ("variance",)
    _needs_brackets = True

    @classmethod
    def _of(cls, kernel: Kernel, variance: Any) -> Self:
        require_single(kernel, "A multiple")
        cast_scalar(variance, "A kernel's factor", jnp.float32)
        return cls(kernel, variance)

    def _measured(self, pairs: RowPairs) -> jax.Array:
        require_single(self.kernel, "A multiple")
        return self.variance * self.kernel._gram(pairs)

    def _factors(self, pairs: RowPairs) -> tuple[jax.Array, jax.Array] | None:
        found = self.kernel._factors(pairs)
        return found and (self.variance * found[0], found[1])

    def _frequencies(self, key: jax.Array, rank: int, row: jax.Array) -> Any:
        return self.kernel._frequencies(key, rank, row)

    def _waves(self, frequencies: Any, pairs: RowPairs) -> Waves:
        amplitudes, angles = self.kernel._waves(frequencies, pairs)
        return root(self.variance) * amplitudes, angles

    def _labels(self) -> list[str]:
        return [f"{shown(self.variance)} * {_bracketed(self.kernel)}"]


def total(terms: Sequence[Kernel]) -> Kernel:
    """The sum of any number of kernels."""
    return Sum._of(*terms) if len(terms) > 1 else terms[0] if terms else Scaled(Linear(), 0.0)


def singles(kernel: Any) -> list[Kernel]:
    """After `_cast`: a kernel for each entry of its list of rates or degrees."""
    if kernel._count == 1:
        return [kernel]
    if isinstance(kernel, Wrapper):
        return [kernel._replace(kernel=single) for single in singles(kernel.kernel)]
    if isinstance(kernel, Polynomial):
        return [kernel._replace(degree=degree) for degree in np.ravel(kernel.degree)]
    return [kernel._replace(omega=omega) for omega in kernel.omega[:, None]]


def absorbing(kernel: Kernel, factor: Any) -> Kernel | None:
    """`factor * kernel` in the form that it has, if each of its terms has a variance to take it."""
    if isinstance(kernel, Scaled):
        return kernel._replace(variance=factor * kernel.variance)
    found = [absorbing(child, factor) for child in kernel._children()]
    takers = [j for j, child in enumerate(found) if child is not None]
    if not takers or (isinstance(kernel, Sum) and len(takers) < len(found)):
        return None
    changed = iter(
        x if isinstance(kernel, Sum) or j == takers[0] else None for j, x in enumerate(found)
    )
    return kernel._map_children(lambda child: next(changed) or child)
