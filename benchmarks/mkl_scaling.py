"""Time and peak memory of `fit_mkl` on workloads A to C, as they are and with more kernels."""

import argparse
import dataclasses
from functools import partial
from pathlib import Path

from benchmarks import harness
from benchmarks.workloads.mkl import WORKLOADS


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.mkl_scaling", description=__doc__)
    parser.add_argument("names", nargs="*", default=["B", "C"], help="default: B C; A needs 21 GB")
    parser.add_argument("--scale", type=int, default=10, help="how many times the kernels")
    parser.add_argument("--dtype", choices=harness.TOLERANCE, default="float64")
    parser.add_argument("--output", type=Path, default=harness.RESULTS, help="folder for the JSON")
    options = parser.parse_args()
    if not set(options.names) <= set("ABC") or options.scale < 1:
        parser.error("choose from A B C, with a scale of at least 1")

    for name in options.names:
        workload, results = WORKLOADS[name], {}
        for scale in (1, options.scale):
            scaled = dataclasses.replace(workload, build=partial(workload.build, scale))
            ours = harness.in_fresh_process(harness.time_ours, scaled, options.dtype, 3)
            print(f"{name} x {scale}: {harness.describe(ours)}", flush=True)
            results[f"x{scale}"] = ours
        harness.write(options.output / f"{name}-scaling-{options.dtype}.json", results)


if __name__ == "__main__":
    main()
