"""Time the library against its peers, and write one JSON file for each workload."""

import argparse
from pathlib import Path

from benchmarks import harness
from benchmarks.workloads import registered


def main() -> None:
    workloads = registered()
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("names", nargs="*", help=f"any of {' '.join(workloads)}; default: all")
    parser.add_argument("--dtype", choices=harness.TOLERANCE, default="float64")
    parser.add_argument("--repeats", type=int, default=5, help="calls behind each median")
    parser.add_argument("--output", type=Path, default=harness.RESULTS, help="folder for the JSON")
    options = parser.parse_args()
    if unknown := [name for name in options.names if name not in workloads]:
        parser.error(f"no workload {unknown[0]}: choose from {' '.join(workloads)}")
    if options.repeats < 1:
        parser.error("--repeats must be at least 1")

    for name in options.names or workloads:
        workload = workloads[name]
        print(f"{name}. {workload.title}", flush=True)
        result = harness.compare(workload, options.dtype, options.repeats)
        print(f"  ltk_jax: {harness.describe(result['ours'])}")
        for label, peer in result["peers"].items():
            if "skipped" in peer:
                print(f"  {label}: skipped, {peer['skipped']}")
            else:
                print(
                    f"  {label}: {peer['seconds']:.3g} s on {peer['threads']} thread(s), "
                    f"gap {peer['gap']:.1e}, {peer['ratio']:.3g} times ours"
                )
        packages = [package for peer in workload.peers for package in peer.requires]
        harness.write(options.output / f"{name}-{options.dtype}.json", result, packages)


if __name__ == "__main__":
    main()
