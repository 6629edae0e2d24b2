"""Speed workloads and published experiments. Run `python -m benchmarks --help`."""
