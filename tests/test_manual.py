"""The names that the manual gives exist, and the notebooks are clean."""

import functools
import json
import re
from pathlib import Path

import pytest

import ltk_jax as ltk

ROOT = Path(__file__).parents[1]


@pytest.mark.parametrize("page", ["choosing", "mathematics"])
def test_the_guides_name_every_fit_and_nothing_that_is_missing(page):
    text = (ROOT / "docs" / f"{page}.md").read_text(encoding="utf-8")
    names = re.findall(r"`(fit_\w+|(?:plot|tasks|dual|penalty|constraints|datasets)\.\w+)", text)
    assert all(functools.reduce(getattr, name.split("."), ltk) for name in names)
    left_out = {name for name in ltk.__all__ if name.startswith("fit_")} - set(names)
    assert (
        left_out
        == {
            "choosing": {"fit_sparse_alternating"},
            "mathematics": {"fit_new_tasks", "fit_mkl_per_target"},
        }[page]
    )


def test_notebooks_hold_no_outputs_and_set_their_source_once():
    files = list((ROOT / "notebooks").glob("*.ipynb"))
    assert len(files) == 9
    for file in files:
        cells = json.loads(file.read_text(encoding="utf-8"))["cells"]
        code = ["".join(cell["source"]) for cell in cells if cell["cell_type"] == "code"]
        assert not any(cell.get("outputs") for cell in cells)
        assert [j for j, source in enumerate(code) if "SOURCE" in source] == [0]
