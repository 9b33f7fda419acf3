"""Operators, kernels and fused chains travel to Dask workers, and select again for each one's CPU.

One of the two workers has its vector features disabled, to stand for an older machine.
"""

import time

import dask.array as da
import numpy as np
from dask.distributed import Client, LocalCluster, wait

import ukernel as uk

BLOCKS, BLOCK = 4, 1 << 20


@uk.fuse
def softsign(x):
    return x / (abs(x) + 1)


def start_cluster():
    cluster = LocalCluster(
        n_workers=1,
        threads_per_worker=1,
        host="127.0.0.1",
        dashboard_address=None,
        scheduler_kwargs={"dashboard_address": "127.0.0.1:0"},  # or it takes port 8787 even so
    )
    # Disabling a feature also disables all that depend on it.
    older = {**cluster.new_spec["options"], "env": {"UKERNEL_DISABLE_FEATURES": "avx,neon"}}
    cluster.worker_spec["older"] = {**cluster.new_spec, "options": older}
    cluster.scale(2)
    return cluster


def map_on(client, worker, function, x):
    """`map_blocks` on one worker alone. Returns the result, and the milliseconds to compute it."""
    parts = client.scatter(np.split(x, BLOCKS), workers=[worker], hash=False)
    blocks = da.concatenate([da.from_delayed(part, (BLOCK,), x.dtype) for part in parts])
    start = time.perf_counter()
    y = client.persist(blocks.map_blocks(function, dtype=x.dtype), workers=[worker])
    wait(y)
    milliseconds = 1e3 * (time.perf_counter() - start)
    return y.compute(), milliseconds


def main():
    x = np.random.default_rng(0).standard_normal(BLOCKS * BLOCK, np.float32).astype(np.float16)
    any_block = uk.TensorInfo((None,), "float16")
    kernel = uk.sigmoid.configure(any_block)
    # For each: what goes to map_blocks, how a worker names its kernel, and the same in NumPy.
    jobs = {
        "operator": (uk.relu6, lambda: uk.relu6.explain(any_block).chosen, lambda x: x.clip(0, 6)),
        "kernel": (kernel.run, lambda: kernel.name, lambda x: 1 / (1 + np.exp(-x))),
        "chain": (softsign, lambda: softsign.explain(any_block).chosen, lambda x: x / (abs(x) + 1)),
    }
    with start_cluster() as cluster, Client(cluster) as client:
        client.wait_for_workers(2)
        for address, worker in client.scheduler_info()["workers"].items():
            for job, (function, name_kernel, in_numpy) in jobs.items():
                chosen = client.submit(name_kernel, workers=[address], pure=False).result()
                map_on(client, address, function, x)  # the first use compiles
                result, ours = map_on(client, address, function, x)
                expected, numpy = map_on(client, address, in_numpy, x)
                np.testing.assert_allclose(result, expected, rtol=4e-3)
                print(
                    f"{job} on worker {worker['name']} chooses {chosen}: "
                    f"ukernel {ours:.0f} ms, NumPy {numpy:.0f} ms"
                )


if __name__ == "__main__":
    main()
