"""The memory, launches and host waits of passes and batches, compiled for an H100 without one.

pip install --no-deps --target FOLDER nvidia-cuda-nvcc-cu12 jax-cuda12-pjrt==V jax-cuda12-plugin==V
PYTHONPATH=FOLDER python -m benchmarks.gpu_memory [NAME ...]  # V is the version of JAX

Each model is fitted on the CPU, and its heaviest pass and stage are then compiled at the size that
a card of 80 GB, or of 16, would be given. Nothing runs on a card, so no speed is measured.
"""

import os
import re
import sys
from contextlib import ExitStack
from importlib.util import find_spec
from types import SimpleNamespace
from unittest import mock

import jax
import numpy as np
from jax.experimental import topologies
from jax.sharding import SingleDeviceSharding

from benchmarks.tables import header, row

H100 = {
    "threads_per_block_limit": 1024,
    "threads_per_warp": 32,
    "shared_memory_per_block": 49152,
    "shared_memory_per_block_optin": 232448,
    "shared_memory_per_core": 233472,
    "threads_per_core_limit": 2048,
    "core_count": 132,
    "fpus_per_core": 128,
    "block_dim_limit_x": 2**31 - 1,
    "block_dim_limit_y": 65535,
    "block_dim_limit_z": 65535,
    "memory_bandwidth": 3352320000000,
    "l2_cache_size": 52428800,
    "clock_rate_ghz": 1.98,
    "device_memory_size": 85049802752,
    "registers_per_core_limit": 65536,
    "registers_per_block_limit": 65536,
}
CARDS, ROWS, MEMBERS = (80, 16), 10**7, 10**5


def h100():
    """It must be made before JAX has opened any device."""
    compiler = find_spec("nvidia.cuda_nvcc").submodule_search_locations[0]
    os.environ["JAX_SKIP_CUDA_CONSTRAINTS_CHECK"] = "1"
    os.environ["XLA_FLAGS"] = f"--xla_gpu_cuda_data_dir={compiler} --xla_gpu_autotune_level=0"
    jax.config.update("jax_platforms", "cpu")
    jax.devices()
    facts = " ".join(f"{name}: {value}" for name, value in H100.items())
    card = (
        f"gpu_device_info {{ {facts} cuda_compute_capability {{ major: 9 minor: 0 }} }} "
        'platform_name: "CUDA" device_description_str: "NVIDIA H100 80GB HBM3" '
        "dnn_version_info { major: 9 minor: 7 } runtime_version { major: 12 minor: 9 }"
    )
    return topologies.get_topology_desc(
        "h100", "cuda", target_config=card, topology="1x1x1"
    ).devices[0]


def cases():
    """Each model, with y and X of 6,000 rows."""
    import l2ejax as l2
    from benchmarks.breadth import FITS, Data

    names = "Normal", "NegativeBinomial", "zeros", "censoring", "vector mixture", "Density", "curve"
    found = {name: FITS[name](Data.of(6000))[0].args for name in names}
    _, y, X = found["Normal"]
    found["mixture of regressions"] = (
        l2.Mixture(l2.Regression(l2.Normal()), 3),
        y + 5 * (np.arange(6000) % 3),
        X,
    )
    return found


def recorded(arguments):
    """The passes of one fit, and the stages of a fit to 100 of its rows."""
    import l2ejax as l2
    from l2ejax.execution import stages
    from l2ejax.sources.paged import PagedSource

    with ExitStack() as stack:
        real = PagedSource._pass
        passes = stack.enter_context(
            mock.patch.object(PagedSource, "_pass", autospec=True, side_effect=real)
        )
        l2.fit(*arguments)
        tiled = stack.enter_context(mock.patch.object(stages, "in_numpy", wraps=stages.in_numpy))
        model, y, *X = arguments
        few = l2.Censored(y.low[:100], y.high[:100]) if isinstance(y, l2.Censored) else y[:100]
        l2.fit(model, few, *(each[:100] for each in X))
    return [call.args for call in passes.call_args_list], tiled.call_args_list


def shaped(tree, sharding, leading=lambda shape: shape):
    def one(leaf):
        return jax.ShapeDtypeStruct(
            leading(np.shape(leaf)), np.result_type(leaf), sharding=sharding
        )

    return jax.tree.map(one, tree)


def heaviest_pass(passes, card, device):
    """Compiled, with its number of launches, and how many of it are in flight at once."""
    from l2ejax.sources import shards

    def block(source, task, args):
        return shards.block_for(task, 2**40, source._shapes, jax.tree.map(np.asarray, args), card)

    source, task, args = min(passes, key=lambda each: block(*each))
    with mock.patch.object(shards, "by_rows"):
        plan = shards.Shards.plan(source._shapes, ROWS, [card])
    size, sharding = min(block(source, task, args), plan.block), shards.by_rows([device])
    page = shaped(source._shapes, sharding, lambda shape: (plan.rows, *shape[1:]))
    everywhere = sharding.update(spec=jax.sharding.PartitionSpec())
    program = shards._sweep.lower(task, size, sharding.mesh, page, shaped(args, everywhere))
    return program.compile(), -(-ROWS // plan.rows), 2


class Launch(Exception):
    """Carries the arguments of a stage's program."""


def heaviest_stage(calls, card, device):
    from l2ejax.execution import stages

    def each(stage, static, *arrays):
        return stages._footprint(stage, static, arrays)

    def launch(*arguments):
        raise Launch(*arguments)

    heaviest = max(calls, key=lambda call: each(*call.args))
    (stage, static, shared, *arrays), options = heaviest.args, dict(heaviest.kwargs)
    arrays, options["only"] = jax.tree.map(
        lambda a: np.broadcast_to(a[:1], (2, *a.shape[1:])), (arrays, options["only"])
    )
    with (
        mock.patch.multiple(stages, current_device=lambda: card, _LARGE_BATCH=0),
        mock.patch.object(stages, "overlapped", lambda jobs: [jobs[0]()]),
    ):
        try:
            with mock.patch.object(stages, "_compiled", launch):
                stages.tiled(stage, static, shared, *arrays, **options)
        except Launch as launched:
            arguments = shaped(launched.args[2:], SingleDeviceSharding(device))
        program = stages._compiled.lower(stage, static, *arguments)
    wanted = MEMBERS * (1 if options["only"] is None else options["only"][0].sum())
    return program.compile(), -(-wanted // arguments[-1][0].size), 1


def cell(compiled, launches, in_flight):
    used = compiled.memory_analysis()
    total = used.temp_size_in_bytes + used.argument_size_in_bytes + used.output_size_in_bytes
    loops = re.findall(r" while\(.*", compiled.as_text())
    waits = sum("known_trip_count" not in each for each in loops)
    return f"{in_flight * total / 1e9:.1f} GB; {launches:,}; {waits}"


def main(names):
    device = h100()
    columns = [f"{work}, {size} GB" for work in ("a pass", "a batch's stage") for size in CARDS]
    header("memory; launches; loops that wait for the host", *columns)
    for name, arguments in cases().items():
        if names and name not in names:
            continue
        cards = [
            SimpleNamespace(
                id=0, platform="gpu", memory_stats=lambda size=size: {"bytes_limit": size * 10**9}
            )
            for size in CARDS
        ]
        work = zip((heaviest_pass, heaviest_stage), recorded(arguments), strict=True)
        with jax.enable_x64(True):
            row(name, *(cell(*each(calls, card, device)) for each, calls in work for card in cards))


if __name__ == "__main__":
    main(sys.argv[1:])
