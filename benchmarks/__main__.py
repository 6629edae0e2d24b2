"""Time the library against its peers, and write JSON, a table and a picture of the results."""

import argparse
from pathlib import Path

from benchmarks import harness, report
from benchmarks.workloads import registered


def main() -> None:
    workloads = registered()
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument(
        "names",
        nargs="*",
        help=f"any of {' '.join(workloads)}; default: all, the large ones only on an accelerator",
    )
    parser.add_argument("--dtype", choices=[*harness.TOLERANCE, "both"], default="float64")
    parser.add_argument("--repeats", type=int, default=5, help="calls behind each median")
    parser.add_argument(
        "--output", type=Path, help="a folder for all that is written, in place of the docs"
    )
    options = parser.parse_args()
    if unknown := [name for name in options.names if name not in workloads]:
        parser.error(f"no workload {unknown[0]}: choose from {' '.join(workloads)}")
    if options.repeats < 1:
        parser.error("--repeats must be at least 1")

    on_cpu = set(harness.in_fresh_process(harness.device_kinds)) == {"cpu"}
    usual = [name for name, workload in workloads.items() if not (workload.is_large and on_cpu)]
    results = options.output or harness.RESULTS
    for name in options.names or usual:
        dtypes = harness.TOLERANCE if options.dtype == "both" else [options.dtype]
        for dtype in [workloads[name].dtype] if workloads[name].dtype else dtypes:
            _run(name, workloads[name], dtype, options.repeats, results)
    report.write(list(workloads), results, options.output or Path(__file__).parents[1] / "docs")


def _run(name: str, workload: harness.Workload, dtype: str, repeats: int, results: Path) -> None:
    print(f"{name}. {workload.title}, in {dtype}", flush=True)
    result = harness.compare(workload, dtype, repeats)
    print(f"  ltk_jax: {harness.describe(result['ours'])}")
    for label, peer in result["peers"].items():
        if "skipped" in peer:
            print(f"  {label}: skipped, {peer['skipped']}")
        else:
            print(
                f"  {label}: {peer['seconds']:.3g} s on {peer['threads'] or 'all'} thread(s), "
                f"gap {peer['gap']:.1e}, ratio to ours: {report.ratio(peer)}"
            )
    packages = [package for peer in workload.peers for package in peer.requires]
    harness.write(results / f"{name}-{dtype}.json", result, packages)


if __name__ == "__main__":
    main()
