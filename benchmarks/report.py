"""One table and one picture of every workload that has been timed."""

import json
from pathlib import Path
from typing import Any

_HEADER = """\
# Speed

`python -m benchmarks` writes this page. [Benchmarks](benchmarks.md) gives the method
and where the time goes. A ratio is the peer's time over ours, so above 1 we are ahead.

![Each peer's time over ours](figures/speed.png)
"""
_COLUMNS = "Workload", "Ours", "First call", "Peak beyond the input", "Peer", "Its time", "Ratio"


def _seconds(value: float) -> str:
    return f"{value:.2f} s" if value >= 1 else f"{1000 * value:.3g} ms"


def _short_of(side: dict[str, Any]) -> str:
    return "" if side["reached_tol"] else f" (stopped at a gap of {side['gap']:.0e})"


def ratio(peer: dict[str, Any]) -> str:
    """The peer's time over ours. There is none if our fit fell short."""
    return f"{peer['ratio']:.3g}" if "ratio" in peer else "none"


def _rows(name: str, result: dict[str, Any]) -> list[list[str]]:
    ours, peak = result["ours"], result["ours"]["peak_bytes"]
    left = [
        f"**{name}.** {result['title']}",
        _seconds(ours["seconds"]) + _short_of(ours),
        _seconds(ours["first_call_seconds"]),
        "not measured" if peak is None else f"{peak / 1e6:.0f} MB",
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
        f"A gap of {result['tol']:g} on {', '.join(hardware['devices'])} ({hardware['processor']}, "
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
    lines, ratios = [_HEADER], {}
    for dtype in ("float64", "float32"):
        paths = {name: results / f"{name}-{dtype}.json" for name in names}
        found = {
            name: json.loads(path.read_text()) for name, path in paths.items() if path.exists()
        }
        if not found:
            continue
        rows = [_COLUMNS, ["---"] * len(_COLUMNS)]
        for name, result in found.items():
            rows += _rows(name, result)
            for label, peer in result["peers"].items():
                if "ratio" in peer:
                    ratios.setdefault(f"{name}: {label}", peer["ratio"])
        lines += [f"## {dtype}\n", *dict.fromkeys(map(_setting, found.values())), ""]
        lines += [*(f"| {' | '.join(row)} |" for row in rows), ""]
    pages.mkdir(parents=True, exist_ok=True)
    (pages / "speed.md").write_text("\n".join(lines), encoding="utf-8")
    if ratios:
        _draw(ratios, pages / "figures" / "speed.png")
    print(f"Wrote {pages / 'speed.md'}")
