"""Objects of different classes never share a compiled program."""

import itertools
import operator

import jax
import pytest

from ltk_jax import constraints, kernels, losses
from ltk_jax._base.pytrees import pytree


def test_classes_with_the_same_fields_have_different_structures():
    alike = [
        *(losses.Square(), losses.Hinge(), losses.Logistic(), losses.SquaredHinge()),
        *(losses.Huber(1.0), losses.EpsilonInsensitive(1.0)),
        *(constraints.Orthant(), constraints.Wedge(), kernels.Gaussian(1), kernels.Laplacian(1)),
    ]
    for first, second in itertools.combinations(alike, 2):
        assert jax.tree.structure(first) != jax.tree.structure(second)


def test_rebuilding_a_tree_runs_a_classs_own_checks_and_leaves_it_frozen():
    @pytree
    class Plain:
        x: float

    @pytree
    class Checked(Plain):
        def __post_init__(self):
            if self.x < 0:
                raise ValueError("negative")

    negated = jax.tree.map(operator.neg, Plain(1.0))
    assert negated == Plain(-1.0)
    with pytest.raises(AttributeError):
        negated.x = 2.0
    with pytest.raises(ValueError, match="negative"):
        jax.tree.map(operator.neg, Checked(1.0))


def test_jit_runs_each_classs_own_program():
    classes = [pytree(type(f"Class{i}", (), {"number": i})) for i in range(60)]
    read = jax.jit(lambda instance: instance.number)
    assert [int(read(cls())) for cls in classes] == list(range(60))
