"""How much memory a kernel fit needs and may have, worked out before anything is allocated."""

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

from ltk_jax.operators._low_rank import MOMENT_BLOCK

# The share of the machine's or the device's memory that a fit may take by default.
_DEFAULT_SHARE = 0.8
_CONTAINER_LIMIT = Path("/sys/fs/cgroup/memory.max")


def _limit() -> float:
    """The accelerator's memory; or the least of the machine's, container's and process's."""
    if statistics := jax.local_devices()[0].memory_stats():
        return statistics["bytes_limit"]
    if sys.platform == "win32":
        return math.inf
    import resource

    limits = [
        os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES"),
        resource.getrlimit(resource.RLIMIT_AS)[0],
    ]
    if _CONTAINER_LIMIT.is_file() and (text := _CONTAINER_LIMIT.read_text().strip()).isdigit():
        limits.append(int(text))
    return min(limit for limit in limits if limit > 0)


def budget_in_bytes(budget: Any) -> float:
    """From None, a number of bytes, or a text such as "4GB" or "512 MiB"."""
    if budget is None:
        return _DEFAULT_SHARE * _limit()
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

    def _bytes(self, side: int, kernel_entries: int) -> int:
        """For a solve that factors matrices of that side."""
        matrices = 6 + 2 * (1 if self.is_square_loss else self.k)
        vectors = self.m * (6 * self.n * self.k + 3 * self.columns)
        itemsize = jax.dtypes.canonicalize_dtype(np.float64).itemsize
        return itemsize * (matrices * side**2 + vectors + kernel_entries)

    def exact(self, stored_matrices: int) -> int:
        return self._bytes(self.m, stored_matrices * self.m**2)

    def low_rank(self, rank: int) -> int:
        features = self.n * rank
        # Forming the features' moments copies a few blocks of them.
        copies = (2 if self.is_square_loss else 3) * min(features, MOMENT_BLOCK) * self.m
        return self._bytes(min(features, self.m), features * (self.m + rank) + copies)

    def rank_within(self, budget: float) -> int | None:
        """A round rank that fits, if there is a useful one."""
        ranks = (1000, 500, 200, 100, 50, 20, 10)
        return next((r for r in ranks if r < self.m and self.low_rank(r) <= budget), None)

    def require(self, needed: int, budget: float, cure: str = "") -> None:
        """Refuse a fit that needs more than the budget; `cure` is the best way out."""
        if needed > budget:
            raise MemoryError(
                f"This fit on about {self.m:,} rows needs about {_readable(needed)}, but the "
                f"memory budget is {_readable(budget)}. {cure}Fewer rows need less; if there is "
                "more memory, raise memory_budget."
            )
