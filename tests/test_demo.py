"""The demo runs, and what it prints adds up."""

import re

import pytest

from ltk_jax import demo


def test_demo_learns_a_sparse_certified_accurate_model(capsys):
    demo.main()
    printed = capsys.readouterr().out
    kept, offered = map(int, re.search(r"kept: (\d+) of (\d+)", printed).groups())
    weights = [float(weight) for weight in re.findall(r"(\S+)  .*: gaussian", printed)]
    assert len(weights) == kept < offered / 2
    assert sum(weights) == pytest.approx(1, abs=0.01)
    assert float(re.search(r"gap: (\S+)", printed)[1]) <= 1e-6
    learned, average = map(float, re.findall(r"accuracy, .*: (.*)%", printed))
    assert min(learned, average) > 95
