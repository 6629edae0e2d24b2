"""How the library's functions are compiled: their precision, and their devices."""

import functools
import math
import os
from collections.abc import Callable
from typing import Any, ParamSpec, TypeVar

import jax
import jax.numpy as jnp
import jaxlib
import numpy as np
from jax.extend.core import take_current_trace
from jax.sharding import AxisType, PartitionSpec

from ltk_jax._base.programs import Programs
from ltk_jax._base.pytrees import with_leaves
from ltk_jax._base.shards import shard_by_shard
from ltk_jax._base.stored_programs import name_of

P = ParamSpec("P")
T = TypeVar("T")

# A fit is many small kernels around a few calls to BLAS, so LLVM's later passes gain nothing.
_CPU_OPTIONS: dict[str, Any] = {"xla_backend_optimization_level": 1}
_CPU_OPTIONS["xla_cpu_prefer_vector_width"] = 512  # Where it is at hand, exp takes half as long.
if _HAS_OLD_EMITTERS := jaxlib.__version__.startswith("0.10."):  # They compile twice as quickly.
    _CPU_OPTIONS["xla_cpu_use_fusion_emitters"] = False
# By default XLA compiles and times many GPU kernels for each product, of which a fit has hundreds.
_GPU_OPTIONS = {"xla_gpu_enable_triton_gemm": False, "xla_gpu_autotune_level": 0}
# What the user has chosen stands.
OPTIONS = {
    backend: {name: x for name, x in own.items() if name not in os.environ.get("XLA_FLAGS", "")}
    for backend, own in {"cpu": _CPU_OPTIONS, "gpu": _GPU_OPTIONS, "plain": {}}.items()
}


def full_precision(function: Callable[P, T]) -> Callable[P, T]:
    """Trace `function` with exact matrix products, which accelerators round by default.

    Only float32 is ever rounded. Float64 must not ask for "highest": on a CPU, JAX 0.12 then takes
    up to twenty times as long over a product with a vector.
    """

    @functools.wraps(function)
    def wrapped(*args: P.args, **kwargs: P.kwargs) -> T:
        dtypes = {leaf.dtype for leaf in jax.tree.leaves((args, kwargs)) if hasattr(leaf, "dtype")}
        sizes = {dtype.itemsize for dtype in dtypes if jnp.issubdtype(dtype, jnp.floating)}
        with jax.default_matmul_precision("default" if sizes == {8} else "highest"):
            return function(*args, **kwargs)

    return wrapped


def product(left: jax.Array, right: jax.Array) -> jax.Array:
    """`left @ right` under `full_precision`, where one of them is large and the other thin.

    A CPU rounds no product, so there float32 too can avoid the cost of asking. The choice is made
    on lowering, which keeps a program that is exported for an accelerator exact.
    """
    if jnp.result_type(left, right) == jnp.float64:
        return left @ right
    unasked = functools.partial(jnp.matmul, precision="default")
    return jax.lax.platform_dependent(left, right, cpu=unasked, default=jnp.matmul)


def summed_product(left: jax.Array, right: jax.Array) -> jax.Array:
    """`product` of two matrices, for a program that runs too seldom to repay a slow compile.

    A CPU takes 40 ms to compile a product with one row or column, and 6 ms for the same as a sum.
    """
    if right.shape[1] == 1:
        return jnp.sum(left * right.T, axis=1, keepdims=True)
    if len(left) == 1:
        return jnp.sum(left.T * right, axis=0, keepdims=True)
    return product(left, right)


def _sharded_automatically(function: Callable[P, T]) -> Callable[P, T]:
    """For use under `jit`: on a mesh with explicit axes, leave the partitioning to the compiler."""

    @functools.wraps(function)
    def wrapped(*args: P.args, **kwargs: P.kwargs) -> T:
        leaves = jax.tree.leaves((args, kwargs))
        traced = {i: leaf for i, leaf in enumerate(leaves) if isinstance(leaf, jax.core.Tracer)}
        meshes = [jax.typeof(leaf).sharding.mesh for leaf in traced.values()]
        meshes.append(jax.sharding.get_abstract_mesh())
        mesh = next((mesh for mesh in meshes if AxisType.Explicit in mesh.axis_types), None)
        if mesh is None:
            return function(*args, **kwargs)

        def call(traced: dict[int, jax.Array]) -> T:
            positional, named = with_leaves((args, kwargs), traced)
            return function(*positional, **named)

        with jax.sharding.use_abstract_mesh(mesh):
            return jax.sharding.auto_axes(call, out_sharding=PartitionSpec())(traced)

    return wrapped


def is_eager() -> bool:
    """Whether no transform is under way. Constant arguments cannot tell."""
    with take_current_trace() as trace:
        return type(trace).__name__ == "EvalTrace"


def compiled(
    *static_names: str, measures_pairs: bool = False
) -> Callable[[Callable[P, T]], Callable[P, T]]:
    """`jax.jit` at full precision, with the named arguments static, and its programs kept on disk.

    On JAX 0.10, what `measures_pairs` of rows goes without a CPU's options, which slow distances
    sixfold there.
    """

    def decorate(function: Callable[P, T]) -> Callable[P, T]:
        traceable = full_precision(_sharded_automatically(shard_by_shard(function)))
        programs = Programs(traceable, static_names, OPTIONS, name_of(function))

        @functools.wraps(function)
        def call(*args: P.args, **kwargs: P.kwargs) -> T:
            eager = is_eager()  # Only an outermost `jit` may have options.
            backend = jax.default_backend() if eager else "plain"
            slows = measures_pairs and _HAS_OLD_EMITTERS and backend == "cpu"
            is_plain = slows or backend not in OPTIONS
            return programs.call(eager, "plain" if is_plain else backend, args, kwargs)

        return call

    return decorate


def on_host_if_known(*static_names: str) -> Callable[[Callable[..., T]], Callable[..., T]]:
    """For small work that is written for either `namespace`: NumPy's, unless it is being traced."""

    def decorate(function: Callable[P, T]) -> Callable[P, T]:
        traceable = compiled(*static_names)(function)

        @functools.wraps(function)
        def call(*args: P.args, **kwargs: P.kwargs) -> T:
            arrays = (x for x in jax.tree.leaves(args) if isinstance(x, jax.Array))
            if any(isinstance(x, jax.core.Tracer) or not x.is_fully_addressable for x in arrays):
                return traceable(*args, **kwargs)
            with np.errstate(all="ignore"):  # Bad values are reported by name.
                return function(*jax.tree.map(np.asarray, args), **kwargs)

        return call

    return decorate


def n_devices() -> int:
    """How many devices the mesh of `jax.set_mesh` has, less any that `shard_map` has taken."""
    mesh = jax.sharding.get_abstract_mesh()
    return math.prod(size for axis, size in mesh.shape.items() if axis not in mesh.manual_axes)


def spread_over_devices(batch: jax.Array) -> jax.Array:
    """Inside a `compiled` function: shard the first axis over the mesh of `jax.set_mesh`."""
    axes = jax.sharding.get_abstract_mesh().auto_axes
    return jax.lax.with_sharding_constraint(batch, PartitionSpec(axes)) if axes else batch
