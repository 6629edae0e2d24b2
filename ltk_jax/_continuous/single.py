"""One search of a family for a given c."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from ltk_jax._base.arrays import nan_if, power_of_two
from ltk_jax._base.compiling import compiled
from ltk_jax._base.inputs import Faults, any_fault, as_count, cast, not_finite, raise_first
from ltk_jax._continuous import checks, search
from ltk_jax._continuous.arguments import shifted_rows
from ltk_jax._continuous.forms import make_form
from ltk_jax._continuous.problem import Catalogue, Domain, make_domain
from ltk_jax._continuous.results import SearchResult
from ltk_jax._continuous.search import Peaks
from ltk_jax._continuous.starts import best_samples
from ltk_jax.kernels._families import KernelFamily, cast_family

BAD_COEF = "c contains NaN or infinity. Pass finite coefficients, such as a result's coef."


def search_kernel(
    family: KernelFamily, X: Any, c: Any, *, key: Any = None, n_starts: int = 64
) -> SearchResult:
    """Maximise c'G(omega) c over a family, and bound the maximum where that can be proved.

    The bound is finite for a Gaussian or Laplacian family with one or two rates, and for a finite
    family. Otherwise the answer is the best of several local maxima. Derivatives of `value` are
    those of the maximum; `params` moves only with a bound that it lies on.

    Args:
        family: One of the families in `ltk_jax.kernels`.
        X: The rows, (m, d). Their dtype is the computation's.
        c: (m,), or (m, k) for the sum of k forms.
        key: A random key, which shifts the screened points. None is a fixed one.
        n_starts: How many ascents to make, each from the best of 16 screened points. A family
            with a bound needs neither this nor `key`.

    >>> import ltk_jax as ltk
    >>> found = ltk.search_kernel(ltk.kernels.GaussianFamily(0, 9), [[0], [1], [2]], [1, 1, -2])
    >>> bool(found.value <= found.upper_bound <= found.value + 1e-6)
    True
    """
    family, X = cast_family(family, given := X)
    X = shifted_rows(family, X, given)[0]
    coef = cast(c, "c", X.dtype)
    if coef.ndim not in (1, 2) or len(coef) != len(X) or coef.size == 0:
        raise ValueError(
            f"c must have shape ({len(X)},) or ({len(X)}, k), with a row for each row of X, "
            f"but has shape {coef.shape}."
        )
    n_starts = as_count(n_starts, "n_starts", 1, checks.MOST_COUNT)
    result, faults, warnings = _search(
        family, X, coef.reshape(len(X), -1), checks.as_key(key), n_starts=n_starts
    )
    raise_first(faults)
    checks.warn_of(warnings)
    return result


def whole_family(domain: Domain, coef: jax.Array, width: int) -> tuple[Peaks, jax.Array] | None:
    """Peaks with the tightest bound that can be had, if there is one."""
    if isinstance(domain.chart, Catalogue):
        return search.enumerate_all(domain, coef)
    if search.has_few_rates(domain):
        slack = jnp.finfo(coef.dtype).eps ** 0.7 * jnp.sum(coef**2)
        return search.prove(domain, coef, width, slack)
    return None


def normalised(coef: jax.Array) -> tuple[jax.Array, jax.Array]:
    """c at a size whose forms neither overflow nor vanish, and the exact factor that undoes it."""
    unit = power_of_two(jnp.max(jnp.abs(coef)))
    return coef / unit, unit


@compiled("n_starts")
def _search(
    family: KernelFamily, X: jax.Array, coef: jax.Array, key: jax.Array, n_starts: int
) -> tuple[SearchResult, Faults, Faults]:
    moving, inputs = make_domain(family, X), (family, X, coef)
    family, X, domain, fixed = lax.stop_gradient((family, X, moving, coef))
    fixed, unit = normalised(fixed)
    peaks, ceiling = whole_family(domain, fixed, X.shape[1]) or (None, jnp.inf)
    if not isinstance(domain.chart, Catalogue):
        kept = domain.chart.spread(1) if peaks is None else peaks.positions[:1]
        n_starts = n_starts if peaks is None else 1
        precision = jnp.finfo(X.dtype).eps ** 0.8
        key = jax.random.wrap_key_data(key, impl="threefry2x32")
        form = make_form(domain, fixed)
        starts = jnp.concatenate([best_samples(form, key, n_starts, kept[0]), kept])
        wanted = jnp.ones(len(starts), bool)
        peaks = search.climb(domain, form, starts, wanted, lambda top: precision * abs(top))
    assert peaks is not None
    position = peaks.positions[jnp.argmax(peaks.values)]
    value = moving.form(position, coef)
    bound = ceiling * unit**2 + (value - lax.stop_gradient(value))

    faults = Faults({BAD_COEF: not_finite(coef)}) | checks.family_faults(family, X, domain)
    faults[checks.NOT_FINITE] = faults.get(checks.NOT_FINITE, False) | jnp.any(
        jnp.isnan(peaks.values)
    )
    result = SearchResult(moving.chart.params(position), value, bound)
    return nan_if(any_fault(faults), result, inputs), faults, checks.range_warnings(family, domain)
