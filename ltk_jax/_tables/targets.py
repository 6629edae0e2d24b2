"""From labels, responses and weights as people hold them to arrays, or to a message."""

import numbers
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
from sklearn.utils import check_array
from sklearn.utils.multiclass import check_classification_targets
from sklearn.utils.validation import column_or_1d

from ltk_jax._tables.categories import UNKNOWN, Lookup
from ltk_jax._tables.values import TIMES, measure, plain

# With more classes than this, most rows must share their class with another.
_FEW_CLASSES = 20


def _is_missing(values: np.ndarray) -> np.ndarray:
    """Where a flat array holds None, or a value that does not equal itself: NaN, NaT or NA."""
    if values.dtype != object:
        return values != values
    is_itself = [value is not None and value == value for value in values]
    return np.array([answer is not True and answer is not np.True_ for answer in is_itself], bool)


def _as_column(values: Any) -> np.ndarray:
    """An array in which what is missing stays so. NumPy would drop a mask, or spell out a NaN."""
    if np.ma.is_masked(values):
        return values.astype(object).filled(np.nan)
    array = np.asarray(values)
    if array.dtype.kind == "U" and not hasattr(values, "dtype"):
        exact = np.asarray(values, dtype=object)
        return exact if _is_missing(exact.ravel()).any() else array
    return array


def _require_present(values: np.ndarray, name: str) -> None:
    if count := int(_is_missing(values.ravel()).sum()):
        raise ValueError(f"{name} has {count} missing value(s) (NaN). Drop those rows.")


def _refuse_times(values: np.ndarray, name: str) -> None:
    first = plain(values.flat[0]) if values.size and values.dtype.kind in "mMO" else None
    if (found := measure(first)) and found[0] in TIMES:
        raise ValueError(
            f"{name} holds {found[0]}, such as {first}. Convert it to numbers in the unit "
            "that you want, as with dt.total_seconds()."
        )


def read_labels(values: Any, name: str) -> tuple[np.ndarray, np.ndarray]:
    """The distinct labels, sorted, and each row's position among them.

    Text that differs only in the spaces around it is one label.
    """
    values = _as_column(values)
    _require_present(values, name)
    try:
        labels, index = np.unique(values, return_inverse=True)
    except TypeError:
        if len(kinds := sorted({type(value).__name__ for value in values})) > 1:
            raise ValueError(f"{name} mixes labels of the types {kinds}. Use one type.") from None
        _, first, index = np.unique(values.astype(str), return_index=True, return_inverse=True)
        labels = values[first]  # An enum has no order of its own.
    if len(labels) > 1 and isinstance(labels[0], str):
        shortest = {x.strip(): j for j, x in sorted(enumerate(labels), key=lambda x: -len(x[1]))}
        kept, place = np.unique([shortest[x.strip()] for x in labels], return_inverse=True)
        labels, index = labels[kept], place[index]
        Lookup.of(map(plain, labels)).warn_of_case(name)
    return labels, index


def find_labels(labels: Iterable[Any], known: np.ndarray, name: str) -> np.ndarray:
    """Each label's position among those of a fit, by what it means. A new one gets `len(known)`."""
    places = {label: j for j, label in enumerate(known)}
    if None in (found := [places.get(label) for label in labels]):
        lookup = Lookup.of(map(plain, known))
        pairs = zip(labels, found, strict=True)
        found = [lookup.find(plain(label), name) if j is None else j for label, j in pairs]
    return np.array([len(known) if j == UNKNOWN else j for j in found], int)


def read_classes(y: Any) -> tuple[np.ndarray, np.ndarray]:
    """`read_labels` for a classifier's y."""
    classes, index = read_labels(column_or_1d(_as_column(y), warn=True), "y")
    if classes.dtype == object and isinstance(classes[0], numbers.Number | np.bool_):
        classes = np.array(classes.tolist())
    if classes.dtype.kind == "f" and not np.isfinite(classes).all():
        raise ValueError("y holds infinity, which is no label. Drop those rows.")
    if len(classes) > max(_FEW_CLASSES, len(index) / 2):
        raise ValueError(
            f"y has {len(classes):,} classes in {len(index):,} rows, so it looks like an "
            "identifier or a continuous measurement. Choose another target, or use a regressor."
        )
    if classes.dtype != object:
        check_classification_targets(classes[index])
    return classes, index


def read_responses(y: Any, kept: tuple[type, ...] = ()) -> np.ndarray:
    """A regressor's y, (m,) for one output or (m, k). An array of a `kept` dtype is not copied."""
    y = _as_column(y)
    _require_present(y, "y")
    _refuse_times(y, "y")
    try:
        y = y if y.dtype.kind == "c" or y.dtype in kept else y.astype(np.float64)
    except (TypeError, ValueError) as error:
        raise ValueError(f"y must hold numbers ({error}). For labels, use a classifier.") from None
    y = check_array(y, ensure_2d=False, input_name="y")
    return y[:, 0] if y.shape[1:] == (1,) else y


def read_sample_weight(sample_weight: Any, n_rows: int) -> np.ndarray:
    """A weight for each row, of which some are positive."""
    if sample_weight is None:
        return np.ones(n_rows)
    if np.isscalar(sample_weight):
        sample_weight = np.full(n_rows, sample_weight)
    _refuse_times(np.asarray(sample_weight), "sample_weight")
    weight = check_array(
        sample_weight, dtype=np.float64, ensure_2d=False, input_name="sample_weight"
    )
    if weight.shape != (n_rows,):
        raise ValueError(f"sample_weight must have shape ({n_rows},), but has {weight.shape}.")
    if (weight < 0).any() or not weight.any():
        raise ValueError("sample_weight must have no negative weight, and must not be all zero.")
    return weight


def weight_of_each_class(class_weight: Any, classes: np.ndarray, totals: np.ndarray) -> np.ndarray:
    """The factor on each class's rows, given the classes' total sample weights."""
    if class_weight is None:
        return np.ones(len(classes))
    if isinstance(class_weight, str) and class_weight == "balanced":
        return totals[totals > 0].mean() / np.where(totals > 0, totals, 1)
    if not isinstance(class_weight, Mapping):
        raise ValueError(
            f'class_weight must be None, "balanced" or a dict by label, not {class_weight!r}.'
        )
    places = find_labels(class_weight, classes, "class_weight")
    unknown = [label for label, j in zip(class_weight, places, strict=True) if j == len(classes)]
    # A fold may lack a class, so a spare label is only suspect while another has no weight.
    if unknown and len(set(places)) <= len(classes):
        raise ValueError(
            f"class_weight names {unknown[0]!r}, but the classes are {classes.tolist()}."
        )
    given = dict(zip(places.tolist(), class_weight.values(), strict=True))
    weights = np.array([given.get(j, 1) for j in range(len(classes))], float)
    if not (np.isfinite(weights) & (weights >= 0)).all():
        raise ValueError(f"class_weight must be finite, and zero or more, not {class_weight!r}.")
    return weights
