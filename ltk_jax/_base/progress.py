"""Progress bars that stay hidden unless the work turns out to be long."""

from typing import Any


def progress_bar(total: int | None, description: str, progress: bool, **options: Any) -> Any:
    """A tqdm bar that appears after two seconds, unless `options` say otherwise."""
    from tqdm import tqdm

    defaults = {"unit": "fit", "delay": 2}
    return tqdm(total=total, desc=description, disable=not progress, **defaults | options)
