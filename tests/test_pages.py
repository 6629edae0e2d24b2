"""The examples on the pages about the kernel fits run, and their own assertions hold."""

import re
from pathlib import Path

import pytest


@pytest.mark.slow
@pytest.mark.parametrize("page", ["mkl.md", "kernels.md", "large-problems.md", "devices.md"])
def test_the_page_runs(page):
    text = (Path(__file__).parents[1] / "docs" / page).read_text("utf-8")
    exec("\n".join(re.findall(r"```python\n(.*?)```", text, re.DOTALL)), names := {})
    assert names["fit"].converged
