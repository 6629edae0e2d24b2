"""One table and one picture of every workload that has been timed."""

import json
from pathlib import Path
from typing import Any

_HEADER = """\
# Speed

`python -m benchmarks` writes this page. [Benchmarks](benchmarks.md) gives the method.
A ratio is the peer's time over ours, so above 1 we are ahead.
Ratios are in float64 at a gap of 1e-6, unless a row has only a time in float32, whose gap is 1e-3.

![Each peer's time over ours](figures/speed.png)
"""
_COLUMNS = (
    "Workload",
    "Ours",
    "In float32",
    "First call",
    "Peak beyond the input",
    "Times the floor",
    "Loop turns",
    "Peer",
    "Its time",
    "Ratio",
)


def _seconds(value: float) -> str:
    return f"{value:.2f} s" if value >= 1 else f"{1000 * value:.3g} ms"


def _short_of(side: dict[str, Any]) -> str:
    return "" if side["reached_tol"] else f" (stopped at a gap of {side['gap']:.0e})"


def ratio(peer: dict[str, Any]) -> str:
    """The peer's time over ours. There is none if our fit fell short."""
    return f"{peer['ratio']:.3g}" if "ratio" in peer else "none"


def _rows(name: str, results: dict[str, Any]) -> list[list[str]]:
    """`results` has one for each precision, of which the first gives the figures."""
    result, narrow = next(iter(results.values())), results.get("float32", {}).get("ours")
    ours = result["ours"]
    peak, floor = ours["peak_bytes"], ours["floor_seconds"]
    left = [
        f"**{name}.** {result['title']}",
        _seconds(ours["seconds"]) + _short_of(ours) if "float64" in results else "",
        _seconds(narrow["seconds"]) + _short_of(narrow) if narrow else "",
        _seconds(ours["first_call_seconds"]),
        "not measured" if peak is None else f"{peak / 1e6:.0f} MB",
        "" if floor is None else f"{ours['seconds'] / floor:,.1f}",
        f"{ours['loop_turns']:,}",
    ]
    right = [
        [label, f"skipped: {peer['skipped']}", ""]
        if "skipped" in peer
        else [label, _seconds(peer["seconds"]) + _short_of(peer), ratio(peer)]
        for label, peer in result["peers"].items()
    ]
    first, *others = right or [["none", "", ""]]
    return [left + first, *([""] * len(left) + row for row in others)]


def _setting(result: dict[str, Any]) -> str:
    hardware = result["hardware"]
    return (
        f"On {', '.join(hardware['devices'])} ({hardware['processor']}, "
        f"{hardware['cores']} cores), with JAX {result['versions']['jax']}."
    )


def _draw(ratios: dict[str, float], path: Path) -> None:
    from matplotlib.figure import Figure

    axes = Figure((7, 0.8 + 0.25 * len(ratios)), layout="constrained").subplots()
    colours = ["C0" if ratio >= 1 else "C3" for ratio in ratios.values()]
    bars = axes.barh(list(ratios), [ratio - 1 for ratio in ratios.values()], left=1, color=colours)
    axes.bar_label(bars, [f"{ratio:.3g}" for ratio in ratios.values()], padding=3, fontsize=8)
    axes.axvline(1, color="black", linewidth=0.8)
    axes.set(xscale="log", xlabel="The peer's time over ours", xmargin=0.1, ymargin=0.01)
    axes.set_xlim(min(1, *ratios.values()) / 2, max(1, *ratios.values()) * 2)
    axes.invert_yaxis()
    path.parent.mkdir(parents=True, exist_ok=True)
    axes.figure.savefig(path, dpi=90)


def write(names: list[str], results: Path, pages: Path) -> None:
    """Write `speed.md` and `figures/speed.png` under `pages`, from the JSON under `results`."""
    rows, ratios, settings = [_COLUMNS, ["---"] * len(_COLUMNS)], {}, {}
    for name in names:
        paths = {dtype: results / f"{name}-{dtype}.json" for dtype in ("float64", "float32")}
        found = {dtype: json.loads(x.read_text()) for dtype, x in paths.items() if x.exists()}
        if not found:
            continue
        rows += _rows(name, found)
        settings |= dict.fromkeys(map(_setting, found.values()))
        peers = next(iter(found.values()))["peers"].items()
        ratios |= {f"{name}: {label}": peer["ratio"] for label, peer in peers if "ratio" in peer}
    lines = [_HEADER, *settings, "", *(f"| {' | '.join(row)} |" for row in rows), ""]
    pages.mkdir(parents=True, exist_ok=True)
    (pages / "speed.md").write_text("\n".join(lines), encoding="utf-8")
    if ratios:
        _draw(ratios, pages / "figures" / "speed.png")
    print(f"Wrote {pages / 'speed.md'}")
