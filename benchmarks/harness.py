"""Time the library and its peers on a workload, and judge every answer by a recomputed gap."""

import argparse
import importlib.metadata
import importlib.util
import json
import multiprocessing
import os
import platform
import re
import statistics
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from threadpoolctl import threadpool_limits

from benchmarks.loop_turns import as_on_an_accelerator, count_turns

RESULTS = Path(__file__).with_name("results")
TOLERANCE = {"float64": 1e-6, "float32": 1e-3}


@dataclass(frozen=True)
class Peer:
    """Another solver. `solve(problem, tol)` imports what `requires` names, and gives an answer.

    One that `uses_jax` gets a process of its own, and a first call that is not timed. One with a
    `setting` is skipped unless that environment variable is set.
    """

    name: str
    solve: Callable[[Any, float], Any]
    requires: tuple[str, ...] = ()
    uses_jax: bool = False
    setting: str | None = None


class SelfTimed(NamedTuple):
    """The answer of a peer that keeps its own time, so that it is not charged for setting up."""

    seconds: float
    answer: Any

    @classmethod
    def of(cls, call: Callable[[], Any]) -> "SelfTimed":
        return cls(*timed(call))


@dataclass(frozen=True)
class Workload:
    """A problem and its solvers. It is sent to another process, so it holds no lambdas.

    Attributes:
        title: One line for the report.
        build: Gives the problem, in NumPy and float64.
        arrays: Gives the problem's large floating arrays, which go to the device before timing.
        fit: `fit(problem, tol, *arrays)` gives the library's answer, a pytree.
        gap: `gap(problem, answer)` for anyone's answer, without the library's help.
        peers: The solvers to beat.
        is_large: Whether it is sized for an accelerator.
        dtype: The only precision that it runs in, if there is just one.
        has_floor: Whether its first array is the data that any method must read.
    """

    title: str
    build: Callable[[], Any]
    arrays: Callable[[Any], Sequence[np.ndarray]]
    fit: Callable[..., Any]
    gap: Callable[[Any, Any], float]
    peers: Sequence[Peer] = ()
    is_large: bool = False
    dtype: str | None = None
    has_floor: bool = True

    def enlarged(self, scale: int, title: str, peers: slice = slice(None)) -> "Workload":
        """The same on `build(scale)`, for an accelerator, with the peers that can cope."""
        build = partial(self.build, scale)
        return replace(self, title=title, build=build, peers=self.peers[peers], is_large=True)


def in_fresh_process(function: Callable[..., Any], *arguments: Any) -> Any:
    """Call `function` where nothing has been compiled or allocated yet."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function, *arguments).result()


def timed(call: Callable[[], Any]) -> tuple[float, Any]:
    start = time.perf_counter()
    answer = jax.block_until_ready(call())
    return answer if isinstance(answer, SelfTimed) else (time.perf_counter() - start, answer)


def watch_memory() -> Callable[[], int | None]:
    """Start watching; the function returned gives the peak in bytes above the present use.

    An accelerator reports its own peak, which cannot be reset. On a CPU it is the resident size of
    the process, compiler included, which only Linux lets us reset: elsewhere the peak is None.
    """
    device = jax.devices()[0]
    if statistics_now := device.memory_stats():
        return lambda: device.memory_stats()["peak_bytes_in_use"] - statistics_now["bytes_in_use"]

    def resident(field: str) -> int:
        return 1024 * int(re.search(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[1])

    try:
        Path("/proc/self/clear_refs").write_text("5")
    except OSError:
        return lambda: None
    before = resident("VmRSS")
    return lambda: resident("VmHWM") - before


def floor_seconds(data: jax.Array) -> float:
    """One product with the data, and one Cholesky factor of the shorter side of its matrices."""
    from ltk_jax._base.compiling import compiled, product  # The release, a peer, has neither.
    from ltk_jax._numerics import linalg

    vector, identity = jnp.ones(data.shape[-1], data.dtype), jnp.eye(min(data.shape[-2:]))

    @compiled()
    def least(data: jax.Array, vector: jax.Array, matrix: jax.Array) -> Any:
        return product(data.reshape(-1, len(vector)), vector), linalg.cholesky(matrix.T)

    return min(timed(lambda: least(data, vector, identity))[0] for _ in range(6))


def loop_turns(workload: Workload, dtype: str) -> int:
    """The turns of its loops, with an accelerator's branches. Call it in a fresh process."""
    jax.config.update("jax_enable_x64", dtype == "float64")
    os.environ["LTK_JAX_CACHE"] = "off"
    problem = workload.build()
    arrays = [array.astype(dtype, copy=False) for array in workload.arrays(problem)]
    with as_on_an_accelerator():
        return count_turns(lambda: workload.fit(problem, TOLERANCE[dtype], *arrays))


def time_ours(workload: Workload, dtype: str, repeats: int) -> dict[str, Any]:
    """The library's times, memory and gap. Call it through `in_fresh_process`."""
    jax.config.update("jax_enable_x64", dtype == "float64")
    jax.config.update("jax_enable_compilation_cache", False)
    os.environ["LTK_JAX_CACHE"] = "off"
    problem, tol = workload.build(), TOLERANCE[dtype]
    on_host = [array.astype(dtype, copy=False) for array in workload.arrays(problem)]
    on_device = jax.block_until_ready(jax.device_put(on_host))

    def measure(arrays: Sequence[Any], calls: int) -> tuple[float, int | None, Any]:
        peak = watch_memory()
        runs = [timed(lambda: workload.fit(problem, tol, *arrays)) for _ in range(calls)]
        return statistics.median(seconds for seconds, _ in runs), peak(), runs[-1][1]

    first, first_peak, _ = measure(on_device, 1)
    later, later_peak, answer = measure(on_device, repeats)
    floor = floor_seconds(on_device[0]) if workload.has_floor else None
    on_device.clear()
    from_numpy, numpy_peak, _ = measure(on_host, repeats)
    gap = workload.gap(problem, jax.device_get(answer))
    return {
        "first_call_seconds": first,
        "seconds": later,
        "floor_seconds": floor,
        "from_numpy_seconds": from_numpy,
        "input_shapes": [array.shape for array in on_host],
        "input_bytes": sum(array.nbytes for array in on_host),
        "first_call_peak_bytes": first_peak,
        "peak_bytes": later_peak,
        "from_numpy_peak_bytes": numpy_peak,
        "gap": gap,
        "reached_tol": bool(gap <= tol),
    }


def time_peer(workload: Workload, peer: Peer, dtype: str, repeats: int) -> dict[str, Any]:
    """The peer's time at its better thread count. It works in float64, to `dtype`'s tolerance."""
    if missing := [name for name in peer.requires if importlib.util.find_spec(name) is None]:
        return {"skipped": f"not installed: {', '.join(missing)}"}
    if peer.setting and not os.environ.get(peer.setting):
        return {"skipped": f"{peer.setting} is not set"}
    for name in peer.requires:
        importlib.import_module(name)  # thread limits only reach libraries that are loaded
    problem, tol, trials = workload.build(), TOLERANCE[dtype], []
    if peer.uses_jax:
        jax.config.update("jax_enable_x64", True)
        timed(lambda: peer.solve(problem, tol))
    for threads in (None,) if peer.uses_jax or peer.setting else (1, 2):  # Limits reach neither.
        times: list[float] = []
        with threadpool_limits(threads):
            while len(times) < repeats and sum(times) < 10:  # a slow peer is run fewer times
                seconds, answer = timed(lambda: peer.solve(problem, tol))
                times.append(seconds)
        gap = workload.gap(problem, jax.device_get(answer) if peer.uses_jax else answer)
        trial = {"threads": threads, "seconds": statistics.median(times), "runs": len(times)}
        trials.append(trial | {"gap": gap, "reached_tol": bool(gap <= tol)})
    best = min(trials, key=lambda trial: (not trial["reached_tol"], trial["seconds"]))
    return best | {"trials": trials}


def compare(workload: Workload, dtype: str, repeats: int) -> dict[str, Any]:
    """Both sides, one after the other, with the peers' times over ours if ours reached the gap."""
    ours = in_fresh_process(time_ours, workload, dtype, repeats)
    ours["loop_turns"], peers = in_fresh_process(loop_turns, workload, dtype), {}
    for peer in workload.peers:
        timing = partial(time_peer, workload, peer, dtype, repeats)
        peers[peer.name] = in_fresh_process(timing) if peer.uses_jax else timing()
    for peer in peers.values():
        if "skipped" not in peer and ours["reached_tol"]:
            peer["ratio"] = peer["seconds"] / ours["seconds"]
            peer["first_call_ratio"] = peer["seconds"] / ours["first_call_seconds"]
    return {"title": workload.title, "tol": TOLERANCE[dtype], "ours": ours, "peers": peers}


def describe(ours: dict[str, Any]) -> str:
    """One line for what `time_ours` measured."""
    peak = "not measured" if ours["peak_bytes"] is None else f"{ours['peak_bytes'] / 1e6:.0f} MB"
    return (
        f"{ours['seconds']:.3g} s (first call {ours['first_call_seconds']:.3g} s, from NumPy "
        f"{ours['from_numpy_seconds']:.3g} s), gap {ours['gap']:.1e}, "
        f"peak beyond {ours['input_bytes'] / 1e6:.0f} MB of input: {peak}"
    )


def environment(packages: Sequence[str] = ()) -> dict[str, Any]:
    """Versions and hardware; `packages` are import names beyond the usual ones."""
    owners = importlib.metadata.packages_distributions()
    wanted = ["ltk_jax", "jax", "jaxlib", "numpy", "scipy", "sklearn", *packages]
    names = [name for package in wanted for name in owners.get(package, ())]
    cpuinfo = Path("/proc/cpuinfo")
    model = re.search(r"model name\s*: (.*)", cpuinfo.read_text()) if cpuinfo.exists() else None
    return {
        "versions": {"python": platform.python_version()}
        | {name: importlib.metadata.version(name) for name in names},
        "hardware": {
            "system": f"{platform.system()} {platform.machine()}",
            "processor": model[1] if model else platform.processor(),
            "cores": len(os.sched_getaffinity(0)) if cpuinfo.exists() else os.cpu_count(),
            "devices": in_fresh_process(device_kinds),
        },
    }


def device_kinds() -> list[str]:
    """Asking claims an accelerator's memory, which the next timing needs."""
    return [device.device_kind for device in jax.devices()]


def write(path: Path, results: dict[str, Any], packages: Sequence[str] = ()) -> None:
    """Save `results` as JSON, with versions and hardware."""
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(json.dumps(results | environment(packages), indent=1) + "\n")
    print(f"Wrote {path}")


def run_studies(studies: dict, module: str, description: str, packages: Sequence[str] = ()) -> None:
    """A command that runs studies, each in a fresh process, and writes a JSON file for each.

    A study is a function followed by its arguments.
    """
    parser = argparse.ArgumentParser(prog=f"python -m benchmarks.{module}", description=description)
    parser.add_argument("names", nargs="*", help=f"any of {' '.join(studies)}; default: all")
    parser.add_argument("--output", type=Path, default=RESULTS, help="folder for the JSON")
    options = parser.parse_args()
    if not set(options.names) <= set(studies):
        parser.error(f"choose from {' '.join(studies)}")
    for name in options.names or studies:
        found = in_fresh_process(*studies[name])
        print(name, found, flush=True)
        write(options.output / f"{module}-{name}.json", found, packages)
