"""Compare nonlin with its peers, and print the ratios. Nothing else should run meanwhile."""

import argparse
import multiprocessing
import os
import sys
from concurrent.futures import ProcessPoolExecutor
from importlib import import_module
from typing import Any

import nonlin as nl
import results
import tables
import torch
from cells import Cell

#: Each module has NAMES and cells(names, threads). The GPU's runs only if asked for.
SUITES = {
    "finetuning": "finetuning",
    "kept": "kept",
    "models": "models",
    "loss": "fused_loss",
    "log_probs": "log_probs",
    "attention": "attention",
    "special": "special",
    "graphs": "graphs",
    "autograd": "autograd",
    "drawn": "drawn",
    "torch": "torch_adapter",
    "compilers": "compilers",
    "transforms": "transforms",
    "small": "small_calls",
    "layers": "layers",
    "transformer": "transformer",
    "activations": "activations",
    "paths": "paths",
    "cliffs": "cliffs",
    "scaling": "scaling",
    "gpu": "on_gpu",
}
#: The options that narrow a suite down, and the suites that take them.
FILTERS = {
    "sizes": ("activations", "paths", "transformer"),
    "match": ("cliffs",),
    "eager": ("drawn", "gpu", "models"),
    "seed": ("attention", "autograd", "drawn"),
}
#: The suites that run with only one of the numbers of threads.
THREADS = {
    "cliffs": slice(1),
    "transforms": slice(1),
    **dict.fromkeys(("finetuning", "kept", "gpu", "loss", "log_probs", "models"), slice(-1, None)),
}
#: ONNX Runtime has no such setting.
PEERS_ON_AVX2 = {
    "ATEN_CPU_CAPABILITY": "avx2",
    "MKL_ENABLE_INSTRUCTIONS": "AVX2",
    "ONEDNN_MAX_CPU_ISA": "AVX2",
    "XLA_FLAGS": "--xla_cpu_max_isa=AVX2",
    "NPY_DISABLE_CPU_FEATURES": "X86_V4 AVX512_ICL AVX512_SPR",
}


def measure(suite: str, names: list[str], filters: dict[str, Any], threads: int) -> list[Cell]:
    """Runs in a process of its own, since JAX and NumPy take their threads from the affinity."""
    nl.set_num_threads(threads)
    torch.set_num_threads(threads)
    options = {name: value for name, value in filters.items() if value and suite in FILTERS[name]}
    measured = import_module(SUITES[suite]).cells(names, threads, **options)
    cells = []
    for cell in measured:
        outcome = f"{cell.ratio:.2f} {cell.fastest_peer}" if len(cell.seconds) > 1 else "no peer"
        figures = ", ".join(f"{name} {value:.4g}" for name, value in cell.seconds.items())
        label = f"{cell.table}, {cell.row}, {cell.size} x{threads}"
        print(
            f"{label}: {outcome} ({figures}) {cell.mib or cell.errors or ''}",
            file=sys.stderr,
            flush=True,
        )
        cells.append(cell)
    return cells


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("suites", nargs="*", help=f"of {', '.join(SUITES)} (default: all but gpu)")
    parser.add_argument("--only", nargs="+", metavar="NAME", help="some functions or models")
    parser.add_argument("--skip", nargs="+", default=[], metavar="NAME", help="all but these")
    parser.add_argument(
        "--sizes", nargs="+", type=int, help="for activations, paths and transformer"
    )
    parser.add_argument("--match", metavar="REGEX", help="for cliffs, such as 'backward.*float16'")
    parser.add_argument(
        "--eager", action="store_true", help="for drawn, gpu and models, leave torch.compile out"
    )
    parser.add_argument("--seed", type=int, help="draws other shapes, for the suites that do")
    parser.add_argument("--threads", nargs="+", type=int, default=sorted({1, nl.get_num_threads()}))
    parser.add_argument(
        "--publish", action="store_true", help="store the cells, and rewrite the tables"
    )
    options = parser.parse_args()
    if unknown := set(options.suites).difference(SUITES):
        parser.error(f"no such suite: {', '.join(sorted(unknown))}")
    modules = {
        s: import_module(SUITES[s])
        for s in options.suites or SUITES
        if options.suites or s != "gpu"
    }
    named = {*(options.only or ()), *options.skip}
    if unknown := named.difference(*(m.NAMES for m in modules.values())):
        parser.error(f"no such name in these suites: {', '.join(sorted(unknown))}")
    filters = {name: getattr(options, name) for name in FILTERS}
    if options.publish and (named or options.sizes or options.match or "gpu" in modules):
        parser.error("only whole suites for the CPU can be published")

    if nl.info()["isa"] == "avx2":
        os.environ.update(PEERS_ON_AVX2)
    cpus = sorted(os.sched_getaffinity(0))
    for suite, module in modules.items():
        wanted = set(options.only or module.NAMES).difference(options.skip)
        if not (names := [name for name in module.NAMES if name in wanted]):
            continue
        cells = []
        for threads in options.threads[THREADS.get(suite, slice(None))]:
            os.sched_setaffinity(0, cpus[-threads:])
            with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as worker:
                cells += worker.submit(measure, suite, names, filters, threads).result()
        if not cells:
            parser.error(f"no case of {suite} matches")
        found = list(results.of_cells(suite, cells))
        print(module.report(cells) if suite == "gpu" else tables.summary(found), flush=True)
        if suite in ("autograd", "cliffs"):
            print(f"\n{getattr(tables, suite)(found)}", flush=True)
        if options.publish:
            command = suite + " --eager" * (options.eager and suite in FILTERS["eager"])
            if options.seed and suite in FILTERS["seed"]:
                command += f" --seed {options.seed}"
            results.store(results.this_run(suite, command), found)
            tables.publish()


if __name__ == "__main__":
    main()
