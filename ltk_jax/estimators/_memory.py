"""How much memory a fit needs and may have, worked out before anything is allocated."""

import dataclasses
import math
import numbers
import os
import re
import sys
from pathlib import Path
from typing import Any

import jax
import numpy as np

from ltk_jax._leaves.fit import LANDMARKS, LEAF_SIZE
from ltk_jax.operators._low_rank import MOMENT_BLOCK

# The share of the machine's or the device's memory that a fit may take by default.
_DEFAULT_SHARE = 0.8
_MOST_EXACT_ROWS = 22_000
_OWN_GROUPS, _GROUPS_ROOT = Path("/proc/self/cgroup"), Path("/sys/fs/cgroup")


def default_device() -> Any:
    """Where JAX puts new arrays. `jax.default_device` takes a device or a platform's name."""
    chosen = jax.config.jax_default_device  # type: ignore[attr-defined]
    return jax.local_devices(backend=chosen)[0] if isinstance(chosen, str | None) else chosen


def _container_limits() -> list[int]:
    """Those of this process's control group and of each one above it, in cgroup v2 and v1."""
    files = []
    for line in _OWN_GROUPS.read_text().splitlines() if _OWN_GROUPS.is_file() else []:
        _, controllers, path = line.split(":", 2)
        if not controllers or "memory" in controllers.split(","):
            root, name = ("memory", "memory.limit_in_bytes") if controllers else ("", "memory.max")
            group = Path(path.lstrip("/"))
            files += [_GROUPS_ROOT / root / folder / name for folder in (group, *group.parents)]
    texts = [file.read_text().strip() for file in files if os.access(file, os.R_OK)]
    return [int(text) for text in texts if text.isdigit()]


def _free_on_accelerator() -> float:
    stats = default_device().memory_stats() or {}
    return max(1, (stats.get("bytes_limit") or math.inf) - stats.get("bytes_in_use", 0))


def _host_limit() -> float:
    """The least of the machine's memory, the container's limit and the process's."""
    if sys.platform == "win32":
        return math.inf
    import resource

    machine = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")
    limits = [machine, resource.getrlimit(resource.RLIMIT_AS)[0], *_container_limits()]
    return min(limit for limit in limits if limit > 0)


def budget_in_bytes(budget: Any) -> float:
    """From None, a number of bytes, or a text such as "4GB" or "512 MiB"."""
    if budget is None:
        return _DEFAULT_SHARE * min(_free_on_accelerator(), _host_limit())
    size = budget
    if match := re.fullmatch(r"(\d+(?:\.\d*)?) *([KMGT])(I?)B", str(budget).strip().upper()):
        size = float(match[1]) * (1024 if match[3] else 1000) ** (1 + "KMGT".index(match[2]))
    if not isinstance(size, numbers.Real) or not float(size) > 0:
        raise ValueError(
            f'memory_budget must be None, a number of bytes or a size like "4GB", not {budget!r}.'
        )
    return float(size)


def _readable(size: float) -> str:
    power = int(np.clip(math.log(size, 1000), 0, 4))
    return f"{size / 1000**power:,.1f} {('bytes', 'kB', 'MB', 'GB', 'TB')[power]}"


def require(needed: float, budget: Any, what: str, cure: str = "") -> None:
    """Refuse `what`, such as "10 rows", if it needs more bytes than a `memory_budget` allows."""
    if needed > (allowed := budget_in_bytes(budget)):
        raise MemoryError(
            f"This fit on {what} needs about {_readable(needed)}, but the memory budget is "
            f"{_readable(allowed)}. {cure}Fewer rows need less; if there is more memory, raise "
            "memory_budget."
        )


@dataclasses.dataclass(frozen=True)
class Needs:
    """The bytes for a fit of n kernels on m rows with k outputs, in each way of holding them.

    `columns` counts the columns of all the views. The square loss lets outputs share a factor.
    """

    n: int
    m: int
    k: int
    columns: int
    is_square_loss: bool
    exact_features: int = 0  # those that a low-rank fit has at any rank

    @property
    def is_slow(self) -> bool:
        """Whether an exact fit would take hours, even on a machine that could hold it."""
        return (1 if self.is_square_loss else self.k) * self.m**3 > _MOST_EXACT_ROWS**3

    def _bytes(self, side: int, kernel_entries: int) -> int:
        """For a solve that factors matrices of that side."""
        matrices = 6 + 2 * (1 if self.is_square_loss else self.k)
        vectors = self.m * (6 * self.n * self.k + 3 * self.columns)
        itemsize = jax.dtypes.canonicalize_dtype(np.float64).itemsize
        return itemsize * (matrices * side**2 + vectors + kernel_entries)

    def exact(self, stored_matrices: int) -> int:
        return self._bytes(self.m, stored_matrices * self.m**2)

    def blocked(self) -> int:
        return self._bytes(math.isqrt(self.m * (LEAF_SIZE + LANDMARKS)), 0)

    def low_rank(self, rank: int) -> int:
        features = self.n * rank + self.exact_features
        # Forming the features' moments copies a few blocks of them.
        copies = (2 if self.is_square_loss else 3) * min(features, MOMENT_BLOCK) * self.m
        return self._bytes(min(features, self.m), features * (self.m + rank) + copies)

    def rank_within(self, budget: float) -> int | None:
        """A round rank that fits, if there is a useful one."""
        ranks = (1000, 500, 200, 100, 50, 20, 10)
        return next((r for r in ranks if r < self.m and self.low_rank(r) <= budget), None)
