"""Objects of different classes never share a compiled program."""

import itertools

import jax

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


def test_jit_runs_each_classs_own_program():
    classes = [pytree(type(f"Class{i}", (), {"number": i})) for i in range(60)]
    read = jax.jit(lambda instance: instance.number)
    assert [int(read(cls())) for cls in classes] == list(range(60))
