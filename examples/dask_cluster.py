"""Stream more logits than fit in memory through a cluster: gelu, cross-entropy and their gradients.

The workers here are local processes. For many machines, give `Client` a scheduler's address.
"""

import argparse
import resource
import sys
import time
from typing import Any

import dask
import dask.array as da
import nonlin as nl
import numpy as np
from distributed import Client, LocalCluster

MIB = 2**20
#: macOS counts ru_maxrss in bytes, and Linux in KiB.
MAXRSS_PER_MIB = 2**20 if sys.platform == "darwin" else 2**10
CLASSES = 1024
ROWS_IN_A_CHUNK = 1024
WORKERS = 2


def local_cluster(worker_mib: int) -> Any:
    return LocalCluster(
        n_workers=WORKERS,
        threads_per_worker=1,
        memory_limit=worker_mib * MIB,
        host="127.0.0.1",
        # Even with no dashboard the scheduler serves its health, by default to every interface.
        scheduler_kwargs={"dashboard": False, "dashboard_address": "127.0.0.1:0"},
        # The freed results that nonlin keeps for reuse count towards a worker's limit.
        env={"NONLIN_CACHE_MB": "16"},
    )


def peak_mib() -> float:
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / MAXRSS_PER_MIB


def loss_from_numpy(x: Any, labels: Any) -> float:
    logits = nl.gelu(x).astype(np.float64)
    return float(np.mean(np.log(np.exp(logits).sum(1)) - logits[np.arange(len(x)), labels]))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--array-mib", type=int, default=4096, help="the size of the logits")
    parser.add_argument("--worker-mib", type=int, default=512, help="each worker's memory limit")
    args = parser.parse_args()

    rows, random = args.array_mib * MIB // (4 * CLASSES), da.random.default_rng(0)
    x = random.standard_normal((rows, CLASSES), dtype=np.float32, chunks=(ROWS_IN_A_CHUNK, -1))
    labels = random.integers(CLASSES, size=rows, chunks=ROWS_IN_A_CHUNK)

    # Nothing is computed yet.
    loss, dlogits = nl.cross_entropy.value_and_grad(nl.gelu(x), labels)
    dbias = nl.gelu.backward(dlogits, x=x).sum(axis=0)

    with local_cluster(args.worker_mib) as cluster, Client(cluster) as client:
        start = time.perf_counter()
        loss, dbias = dask.compute(loss, dbias)
        seconds = time.perf_counter() - start
        peak = max(client.run(peak_mib).values())
        sample = dask.compute(x.blocks[0], labels.blocks[0])

    print(f"logits:                       {x.nbytes / MIB:.0f} MiB")
    print(f"memory limit of all workers:  {WORKERS * args.worker_mib} MiB")
    print(f"peak memory of a worker:      {peak:.0f} MiB")
    print(f"time:                         {seconds:.1f} s")
    print(f"loss:                         {loss:.4f}")
    print(f"loss, from NumPy on a sample: {loss_from_numpy(*sample):.4f}")
    print(f"norm of a bias's gradient:    {np.linalg.norm(dbias):.3e}")


if __name__ == "__main__":
    main()
