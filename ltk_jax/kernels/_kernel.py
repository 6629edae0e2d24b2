"""What every kernel is: a pytree that names its numbers, and gives a Gram matrix."""

import abc
import dataclasses
from collections.abc import Callable, Iterator
from typing import Any, ClassVar, Literal, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np

from ltk_jax._base.arrays import nan_if
from ltk_jax._base.compiling import compiled, on_host_if_known
from ltk_jax._base.frozen import Frozen
from ltk_jax._base.inputs import Faults, cast, cast_scalar, is_traced, not_finite
from ltk_jax.kernels._measures import Measure, RowPairs
from ltk_jax.kernels._rows import (
    Header,
    as_matching_rows,
    as_numbers,
    as_rows,
    is_narrowed,
    refusal,
    row_faults,
    with_remainders,
)

# The amplitudes (r, 1) and the angles (kernels, r, rows) of random Fourier features.
Waves = tuple[Any, jax.Array]


class Number(NamedTuple):
    """A number or an array in an expression.

    Attributes:
        role: A "positive" parameter is at least 0, and a "free" one has either sign. A "constant"
            describes the data, as a column's median does, and is not for learning.
        owner: The kernel that holds it.
    """

    name: str
    value: Any
    role: Literal["positive", "free", "constant"]
    owner: "Kernel"


class Kernel(abc.ABC):
    """A positive semidefinite function of two rows, as an immutable pytree of its numbers.

    `a + b`, `a * b` and `2.0 * a` are kernels again, and so is `a.on(columns)`.

    >>> import pandas as pd
    >>> from ltk_jax.kernels import Linear, Periodic
    >>> kernel = 2.0 * Periodic(12).on("month") + Linear().on("dose", scale=0.5)
    >>> kernel
    2 * periodic(period=12, omega=1).on(month) + linear.on(dose: 0.5)
    >>> print(kernel(pd.DataFrame({"month": [1, 13], "dose": [2, 4]})).round(3))
    [[3. 4.]
     [4. 6.]]
    """

    # The fields that are parameters. Any other that holds a number is a constant.
    _positive: ClassVar[tuple[str, ...]] = ()
    _free: ClassVar[tuple[str, ...]] = ()
    # The fields that may hold more than one number.
    _arrays: ClassVar[tuple[str, ...]] = ()
    # The measure that it is a function of, if it is. `relative=True` rescales a distance.
    _measure: ClassVar[Measure | None] = None
    # Whether inner products may be taken about any origin once the kernel is centred.
    _centering_removes_origin: ClassVar[bool] = False
    # Whether its label is more than one call.
    _needs_brackets: ClassVar[bool] = False
    # So that NumPy leaves `np.float64(2) * kernel` to the kernel.
    __array_ufunc__ = None

    def __init_subclass__(cls) -> None:
        for name in ("__repr__", "__eq__", "__hash__"):  # A dataclass would write its own.
            setattr(cls, name, getattr(Kernel, name))

    def __call__(self, X: Any, Z: Any = None, *, exact_distances: bool = True) -> jax.Array:
        """The Gram matrix (m, m') between the rows X (m, d) and Z (m', d). By default Z is X.

        With `exact_distances=False`, Euclidean distances come from one matrix product. That is
        quicker on many columns, but loses digits between rows that are close together.
        """
        return _checked(self, X, Z, "gram" if exact_distances else "rough gram")

    def diagonal(self, X: Any) -> jax.Array:
        """k(x, x) for each row x of X (m, d), with shape (m,)."""
        return _checked(self, X, None, "diagonal")

    def on(self, columns: Any, scale: Any = 1.0) -> "Kernel":
        """This kernel on some columns, each multiplied by its entry of `scale`; see `OnColumns`."""
        from ltk_jax.kernels._transforms import OnColumns

        return OnColumns(self, columns, scale)

    def resolve(self, X: Any) -> Self:
        """With its columns found in the table X. It then takes X's arrays too, as `jit` needs.

        >>> import pandas as pd
        >>> from ltk_jax.kernels import Linear
        >>> kernel = Linear().on("b").resolve(pd.DataFrame({"a": [1.0], "b": [2.0]}))
        >>> kernel([[5.0, 3.0]]).tolist()
        [[9.0]]
        """
        return self._cast(jax.dtypes.canonicalize_dtype(np.float64))._resolve(Header.of(X))

    def __add__(self, other: Any) -> "Kernel":
        from ltk_jax.kernels._algebra import Sum

        return self if isinstance(other, int) and other == 0 else Sum._of(self, other)

    def __mul__(self, other: Any) -> "Kernel":
        from ltk_jax.kernels._algebra import Product, Scaled

        return Product._of(self, other) if isinstance(other, Kernel) else Scaled._of(self, other)

    __radd__, __rmul__ = __add__, __mul__

    def __repr__(self) -> str:
        labels = self._labels()
        return labels[0] if len(labels) == 1 else f"[{', '.join(labels)}]"

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Kernel) and _content(self) == _content(other)

    def __hash__(self) -> int:
        return hash(_content(self))

    # Evaluating. It has two stages, so that the kernels of a list share the first.

    @abc.abstractmethod
    def _measured(self, pairs: RowPairs) -> jax.Array:
        """A number for each pair of rows: the kernel, or what `_values` makes it from."""

    def _values(self, measured: jax.Array, up_to_constant: bool) -> jax.Array:
        """The kernels, along a new first axis.

        With `up_to_constant`, a constant may be left out so that centring does not cancel it.
        """
        return measured[None]

    def _gram(self, pairs: RowPairs) -> jax.Array:
        """One kernel after `_cast` and `_resolve`, with no check."""
        return self._values(self._measured(pairs), False)[0]

    def _factors(self, pairs: RowPairs) -> tuple[jax.Array, jax.Array] | None:
        """For a kernel of few features: L (m, r) and R (m', r), such that its `_gram` is L R'."""
        return None

    @property
    def _count(self) -> int:
        """How many kernels of a bank it stands for."""
        return 1

    def _in_turns(self) -> tuple["Kernel", int]:
        """What gives its `_values` in equal parts, stacked along a first axis; and how many."""
        return jax.tree.map(lambda parameter: jnp.asarray(parameter)[None], self), 1

    def _frequencies(self, key: jax.Array, rank: int, row: jax.Array) -> Any:
        """The random draws for `rank` Fourier features of rows like `row`, (1, d)."""
        raise ValueError(
            f'{type(self).__name__} has no random Fourier features. Use method="nystroem".'
        )

    def _waves(self, frequencies: Any, pairs: RowPairs) -> Waves:
        """The features' waves at the rows `pairs.X`, about the origin `pairs.Z`, (1, d)."""
        raise NotImplementedError

    # Its structure.

    def _children(self) -> tuple["Kernel", ...]:
        return ()

    def _map_children(self, function: Callable[["Kernel"], "Kernel"]) -> Self:
        return self

    def _nodes(self) -> Iterator["Kernel"]:
        """Every kernel in it, and itself last."""
        for child in self._children():
            yield from child._nodes()
        yield self

    def _terms(self) -> list["Kernel"]:
        """The kernels that it is the sum of, each with the factors and transforms around it."""
        return [self]

    def _resolve(self, header: Header) -> Self:
        """With its columns found, and its shapes checked against them."""
        return self._map_children(lambda child: child._resolve(header))

    def _reads(self, width: int) -> set[int]:
        """After `_resolve`: the positions of the columns that it depends on."""
        found = [child._reads(width) for child in self._children()]
        return set().union(*found) if found else set(range(width))

    # Its numbers.

    def _own(self) -> dict[str, Any]:
        fields = dataclasses.fields(self)  # type: ignore[arg-type]
        names = [x.name for x in fields if not x.metadata.get("static")]
        return {name: getattr(self, name) for name in names if name not in ("kernel", "kernels")}

    def _replace(self, **changes: Any) -> Self:
        return dataclasses.replace(self, **changes)  # type: ignore[type-var]

    def _role(self, name: str) -> Literal["positive", "free", "constant"]:
        return (
            "positive" if name in self._positive else "free" if name in self._free else "constant"
        )

    def _numbers(self) -> list[Number]:
        """After `_cast`: an entry for each of `jax.tree.leaves`, in their order."""
        return [
            Number(name, value, node._role(name), node)
            for node in self._nodes()
            for name, value in node._own().items()
        ]

    def _cast(self, dtype: Any) -> Self:
        """With its numbers as arrays of `dtype`."""
        own = {
            name: (cast if name in self._arrays else cast_scalar)(value, name, dtype)
            for name, value in self._own().items()
        }
        return self._map_children(lambda child: child._cast(dtype))._replace(**own)

    def _own_faults(self) -> dict[str, Any]:
        """What else its numbers must meet, beyond being finite and fitting their role."""
        return {}

    def _faults(self) -> Faults:
        found = [fault for node in self._nodes() for fault in node._own_faults().items()]
        for name, value, role, _ in self._numbers():
            if role == "positive":
                is_bad = not_finite(value) | (value < 0).any()
                found.append((f"{name} must be finite and at least 0.", is_bad))
            else:
                found.append((f"{name} must be finite.", not_finite(value)))
        return merged(found)

    def _labels(self) -> list[str]:
        """A name for each kernel."""
        return [label(type(self).__name__.lower(), **self._own())]


def merged(found: list[tuple[str, Any]]) -> Faults:
    """Each message once, which applies if any of its flags does."""
    faults = Faults()
    for message, applies in found:
        faults[message] = applies | faults[message] if message in faults else applies
    return faults


def entries(value: Any) -> list[Any]:
    """The numbers of an array or a list, one by one."""
    return [x for leaf in jax.tree.leaves(value) for x in _flat(leaf)]


def _flat(leaf: Any) -> Any:
    return ["traced"] * leaf.size if is_traced(leaf) else np.ravel(np.asarray(leaf)).tolist()


def shown(value: Any) -> str:
    """A number, or the first few of an array."""
    found = entries(value)
    texts = [f"{x:g}" if isinstance(x, float) else str(x) for x in found[:6]]
    return texts[0] if len(found) == 1 else f"[{', '.join(texts + ['...'] * (len(found) > 6))}]"


def label(name: str, /, **numbers: Any) -> str:
    listed = ", ".join(f"{key}={shown(value)}" for key, value in numbers.items())
    return f"{name}({listed})" if numbers else name


def require_single(kernel: Any, what: str) -> None:
    if not isinstance(kernel, Kernel):
        raise ValueError(f"{what} takes kernels, such as Gaussian(1.0), not {kernel!r}.")
    if kernel._count != 1:
        raise ValueError(
            f"{what} takes single kernels, but {kernel} is a list of rates or degrees, which "
            "stands for several kernels of a bank. For a rate per column, use .on(columns, scale)."
        )


def _content(kernel: Kernel) -> tuple[Any, Frozen]:
    leaves, structure = jax.tree.flatten(kernel)
    return structure, Frozen(*(id(leaf) if is_traced(leaf) else leaf for leaf in leaves))


@on_host_if_known()
def _input_faults(kernel: Kernel, X: Any, Z: Any) -> Faults:
    read = sorted(kernel._reads(X.shape[1]))
    X, Z = (x if x is None or len(read) == x.shape[1] else x[:, np.array(read)] for x in (X, Z))
    return row_faults(X, "X") | row_faults(X if Z is None else Z, "Z") | kernel._faults()


@compiled("what", measures_pairs=True)
def _evaluate(kernel: Kernel, X: Any, Z: Any, refused: jax.Array | None, what: str) -> jax.Array:
    others = None if what == "diagonal" else X if Z is None else Z
    values = kernel._gram(RowPairs(X, others, roughly=what == "rough gram"))
    return values if refused is None else nan_if(refused, values, (kernel, X, Z))


def _checked(kernel: Kernel, X: Any, Z: Any, what: str) -> jax.Array:
    require_single(kernel, "A Gram matrix")
    header, Z = Header.of(X), None if Z is X else Z
    kernel = kernel._resolve(header)
    read = kernel._reads(header.width)
    X = as_numbers(X, read)
    rows, others = as_rows(X, "X"), None
    if Z is not None:
        header.require_match(Z, "Z", "X")
        others = as_matching_rows(Z := as_numbers(Z, read), "Z", rows, None, "X")
    kernel = kernel._cast(rows.dtype)
    refused = refusal(_input_faults(kernel, rows, others))
    if any(table is not None and is_narrowed(table, rows.dtype) for table in (X, Z)):
        rows, others = with_remainders(X), None if Z is None else with_remainders(Z)
    return _evaluate(kernel, rows, others, refused, what)
