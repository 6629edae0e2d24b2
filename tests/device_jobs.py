"""Fits on several devices. Each job needs a process of its own, and prints JSON.

Run as `device_jobs.py JOB [ARGUMENTS]`.
"""

import json
import os
import sys

import jax
import numpy as np
from jax.flatten_util import ravel_pytree
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

import ltk_jax as ltk

rng = np.random.default_rng(0)
X = rng.normal(size=(48, 400))
GRAMS = np.exp(-((X.T[:, :, None] - X.T[:, None]) ** 2))
Y = np.sin(2 * X[:, 0]) + X[:, 1]
FEATURES = rng.normal(size=(3, 20, 2000))
TARGETS = FEATURES[0, 0] + FEATURES[1, 1] + rng.normal(size=2000)


def on_stack(grams):
    return ltk.fit_mkl(grams, Y, 0.1)


def on_features(features):
    return ltk.fit_mkl(ltk.operators.LowRankKernels(features), TARGETS, 0.1)


def over_gammas(gammas):
    return jax.vmap(lambda gamma: ltk.fit_mkl(GRAMS[:4], Y, gamma))(gammas)


def per_target(y):
    return ltk.fit_mkl_per_target(GRAMS[:3], y, fit_intercept=True)


def search(c):
    family = ltk.kernels.GaussianFamily(0.01, 10, blocks=[0, 1, 2])
    return ltk.search_kernel(family, X[:, :3], c)


# Each function, its argument, and how that is sharded.
JOBS = {
    "stack": (on_stack, GRAMS, P("d")),
    "features": (on_features, FEATURES, P(None, None, "d")),
    "batch": (over_gammas, np.array([0.1, 1, 2, 3]), P("d")),
    "targets": (per_target, np.sin(X[:, :3]) @ rng.normal(size=(3, 400)) + X, P(None, "d")),
    "search": (search, Y, P()),
}


def numbers(result):
    names = ("value", "params") if hasattr(result, "value") else ("objective", "weights", "coef")
    return np.concatenate([np.ravel(getattr(result, name)) for name in names]).tolist()


def on_four_devices(name, axis_type):
    jax.config.update("jax_num_cpu_devices", 4)
    function, argument, spec = JOBS[name]
    mesh = jax.make_mesh((4,), ("d",), axis_types=(AxisType[axis_type],))
    with jax.set_mesh(mesh):
        sharded = jax.device_put(argument, spec)
        lowered = jax.jit(function).lower(sharded)
        program = lowered.compile()
        result = program(sharded)
    memory = program.memory_analysis()
    return {
        "numbers": numbers(result),
        "share": (memory.argument_size_in_bytes + memory.temp_size_in_bytes) / argument.nbytes,
        "divides": "sdy.manual_computation" in lowered.as_text(),
        "communicates": any(word in program.as_text() for word in ("all-gather", "all-reduce")),
    }


def summary(result):
    return result.objective.sum() + (result.coef**2).sum()


def in_shard_map(name, order):
    """A fit or its derivatives on two shards of y, and with no mesh."""
    jax.config.update("jax_num_cpu_devices", 4)
    from test_devices import FITS

    def read(X, y):
        return summary(FITS[name](X, y))

    def on_shards(function):
        mesh = jax.sharding.Mesh(np.reshape(jax.devices(), (2, 2)), ("d", "idle"))
        return jax.shard_map(function, mesh=mesh, in_specs=(P(), P("d")), out_specs=P("d"))

    def slopes(function):  # X is the same on every shard, so its derivative sums over them.
        return jax.grad(lambda X, y: function(X, y).sum(), (0, 1))

    each, own_slopes = jax.vmap(read, (None, 0)), jax.vmap(jax.grad(read, (0, 1)), (None, 0))

    def shared_slopes(X, y):  # JAX takes that sum inside `shard_map` too, and gives it to each.
        in_X, in_y = own_slopes(X, y)
        return in_X.sum(axis=0) + 0 * in_X, in_y

    sharded, whole = {
        "values": (on_shards(lambda X, y: read(X, y[0])[None]), each),
        "grad inside": (on_shards(own_slopes), shared_slopes),
        "grad outside": (slopes(on_shards(each)), slopes(each)),
    }[order]
    data = X[:24, :4], np.sign(X[:24, 4:6] + X[:24, :1]).T
    found, expected = (ravel_pytree(jax.jit(f)(*data))[0].tolist() for f in (sharded, whole))
    return {"found": found, "expected": expected}


def as_one_of_two_processes(port, rank):
    address = f"127.0.0.1:{port}"
    jax.distributed.initialize(address, 2, int(rank), coordinator_bind_address=address)
    sharding = NamedSharding(jax.make_mesh((2,), ("d",)), P("d"))
    grams = jax.make_array_from_process_local_data(sharding, np.split(GRAMS, 2)[int(rank)])
    return {"numbers": numbers(on_stack(grams)), "held": len(grams.addressable_data(0))}


def on_one_core():
    os.sched_setaffinity(0, {min(os.sched_getaffinity(0))})
    family = ltk.kernels.GaussianFamily(0.01, 10)
    fit = jax.jit(lambda y: ltk.fit_continuous(family, X[:, :3], y, 0.1).objective)
    program = fit.lower(Y).as_text("hlo")
    return {"calls": program.count('"lapack_'), "typed": program.count("TYPED_FFI")}


if __name__ == "__main__":
    jax.config.update("jax_enable_x64", True)
    print(json.dumps(globals()[sys.argv[1]](*sys.argv[2:])))
