"""The demo runs, and what it prints adds up."""

import re

import pytest

from ltk_jax import demo


def test_the_demo_beats_its_peer_with_a_certified_model(capsys):
    demo.main(repeats=1)
    printed = capsys.readouterr().out
    ours, peer = map(float, re.findall(r"log loss (\S+),", printed))
    assert ours < peer
    assert float(re.search(r"error (\S+)%", printed)[1]) < 3
    weights = map(float, re.findall(r"weight (\S+)", printed))
    assert sum(weights) == pytest.approx(1, abs=0.01)
    assert float(re.search(r"gap of (\S+):", printed)[1]) <= 1e-6
    assert "flavanoids" in printed
