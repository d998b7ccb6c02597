"""Compare nonlin with its peers, and print the ratios. Nothing else should run meanwhile."""

import argparse
import multiprocessing
import os
import sys
from concurrent.futures import ProcessPoolExecutor
from importlib import import_module

import chart
import nonlin as nl
import torch
from cells import Cell
from report import DOCS, chart_name

#: Each module has NAMES, cells(names, threads) and report(cells). The GPU's runs only if asked for.
SUITES = {
    "graphs": "graphs",
    "torch": "torch_adapter",
    "layers": "layers",
    "activations": "activations",
    "paths": "paths",
    "scaling": "scaling",
    "gpu": "on_gpu",
}
#: ONNX Runtime has no such setting.
PEERS_ON_AVX2 = {
    "ATEN_CPU_CAPABILITY": "avx2",
    "MKL_ENABLE_INSTRUCTIONS": "AVX2",
    "ONEDNN_MAX_CPU_ISA": "AVX2",
    "XLA_FLAGS": "--xla_cpu_max_isa=AVX2",
    "NPY_DISABLE_CPU_FEATURES": "X86_V4 AVX512_ICL AVX512_SPR",
}


def measure(suite: str, names: list[str], sizes: list[int] | None, threads: int) -> list[Cell]:
    """Runs in a process of its own, since JAX and NumPy take their threads from the affinity."""
    nl.set_num_threads(threads)
    torch.set_num_threads(threads)
    options = {"sizes": sizes} if sizes and suite in ("activations", "paths") else {}
    measured = import_module(SUITES[suite]).cells(names, threads, **options)
    cells = []
    for cell in measured:
        print(
            f"{cell.table}, {cell.row}, {cell.size} x{threads}: {cell.ratio:.2f}", file=sys.stderr
        )
        cells.append(cell)
    return cells


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("suites", nargs="*", help=f"of {', '.join(SUITES)} (default: all but gpu)")
    parser.add_argument("--only", nargs="+", metavar="NAME", help="some functions or models")
    parser.add_argument("--sizes", nargs="+", type=int, help="for activations and paths")
    parser.add_argument("--threads", nargs="+", type=int, default=sorted({1, nl.get_num_threads()}))
    parser.add_argument("--publish", action="store_true", help="rewrite the figures in docs/")
    options = parser.parse_args()
    if unknown := set(options.suites).difference(SUITES):
        parser.error(f"no such suite: {', '.join(sorted(unknown))}")
    modules = {
        s: import_module(SUITES[s])
        for s in options.suites or SUITES
        if options.suites or s != "gpu"
    }
    if unknown := set(options.only or ()).difference(*(m.NAMES for m in modules.values())):
        parser.error(f"no such name in these suites: {', '.join(sorted(unknown))}")
    if options.publish and (options.only or options.sizes):
        parser.error("only whole suites can be published")

    if nl.info()["isa"] == "avx2":
        os.environ.update(PEERS_ON_AVX2)
    cpus = sorted(os.sched_getaffinity(0))
    for suite, module in modules.items():
        if not (names := [name for name in module.NAMES if name in (options.only or [name])]):
            continue
        cells = []
        for threads in options.threads[-1:] if suite == "gpu" else options.threads:
            os.sched_setaffinity(0, cpus[-threads:])
            with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as worker:
                cells += worker.submit(measure, suite, names, options.sizes, threads).result()
        report = module.report(cells)
        print(report, flush=True)
        if options.publish:
            report.publish()
            if suite == "activations":
                chart.draw(cells, DOCS / chart_name())


if __name__ == "__main__":
    main()
