"""The speed workloads. Each module here lists its own in `WORKLOADS`, a dict by name."""

import importlib
import pkgutil

from benchmarks.harness import Workload


def registered() -> dict[str, Workload]:
    """Every workload, sorted by name."""
    found = {}
    for module in pkgutil.iter_modules(__path__):
        found |= importlib.import_module(f"{__name__}.{module.name}").WORKLOADS
    return dict(sorted(found.items()))
