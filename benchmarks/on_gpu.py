"""The CUDA backend against a copy, PyTorch, torch.compile and cuDNN, on arrays of 256 MiB."""

import statistics
from collections.abc import Iterator
from functools import partial
from typing import Any

import gpu_host_time
import gpu_model
import nonlin as nl
import torch
from cells import COPY, Cell
from gpu_jobs import JOBS, Job
from labels import markdown_table
from peers import COMPILED
from timing import OURS, Call

DEVICE, BYTES = "cuda", 256 << 20
HOST_TIME, MODEL = "host_time", "llama"
NAMES = [MODEL, HOST_TIME, *JOBS]
PEER_TITLES = {"torch": "PyTorch", COMPILED: "torch.compile", "cudnn": "cuDNN"}
_ROUNDS, _CALLS = 5, 4


def seconds_per_call(calls: dict[str, Call], repeats: int = _ROUNDS) -> dict[str, float]:
    def burst(call: Call) -> float:
        start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        call()  # The host gets ahead while this one runs, as it does in a program.
        start.record()
        for _ in range(_CALLS):
            call()
        end.record()
        end.synchronize()
        return float(start.elapsed_time(end)) / 1e3 / _CALLS

    rounds = [{name: burst(call) for name, call in calls.items()} for _ in range(repeats)]
    return {name: statistics.median(times[name] for times in rounds) for name in calls}


def on_cudnn(call: Call) -> Call | None:
    def chosen() -> Any:
        with nl.use_backend("cudnn"):
            return call()

    try:
        chosen()
    except nl.BackendError:
        return None
    return chosen


def compiled(formula: partial[Any]) -> Call:
    torch.compiler.reset()
    function = torch.compile(lambda *given: formula.func(*given, **formula.keywords), dynamic=False)

    def call() -> Any:
        results = function(*formula.args)
        return results[0] if isinstance(results, tuple) else results

    return call


def _agrees(theirs: Any, ours: Any) -> bool:
    tolerance = 1e-3 if ours.dtype == torch.float32 else 0.05
    close = torch.isclose(theirs, ours, tolerance, tolerance * ours.abs().mean().item())
    # Conventions differ at kinks, which a 16-bit sample often lands on.
    return bool(close.count_nonzero() >= (1 - 2 * tolerance) * close.numel())


def _cell(job: Job, x: Any, threads: int, compiles: bool) -> Cell:
    given = {
        "torch": job.eager,
        COMPILED: compiled(job.formula) if compiles and job.formula else None,
        "cudnn": on_cudnn(job.ours),
    }
    peers = {name: call for name, call in given.items() if call}
    # The other cells are still wanted, so this is no error.
    notes = [
        f" ({name} DISAGREES)" for name, call in peers.items() if not _agrees(call(), job.ours())
    ]
    source = x[: job.size]
    copy = partial(torch.empty_like(source).copy_, source)
    seconds = seconds_per_call({OURS: job.ours, **peers, COPY: copy})
    seconds[COPY] *= job.arrays / 2
    table = str(x.dtype).removeprefix("torch.")
    return Cell(table, job.row + "".join(notes), job.size, threads, seconds)


def _model_cells(threads: int) -> Iterator[Cell]:
    steps = gpu_model.steps(DEVICE)
    losses, peaks = {}, {}
    for name, step in steps.items():
        torch.cuda.reset_peak_memory_stats()
        losses[name] = step()
        peaks[name] = (torch.cuda.max_memory_allocated() - torch.cuda.memory_allocated()) / 2**30
    torch.testing.assert_close(losses[OURS], losses["torch"], rtol=1e-3, atol=0)
    times = {name: seconds * 1e3 for name, seconds in seconds_per_call(steps, 3).items()}
    yield Cell(MODEL, "time, in ms", 0, threads, times)
    yield Cell(MODEL, "peak memory beyond the weights, in GiB", 0, threads, peaks)


def cells(names: list[str], threads: int, eager: bool = False) -> Iterator[Cell]:
    torch.manual_seed(0)
    if MODEL in names:
        yield from _model_cells(threads)
    if HOST_TIME in names:
        for row, seconds in gpu_host_time.seconds(DEVICE):
            yield Cell(HOST_TIME, row, 0, threads, {name: s * 1e6 for name, s in seconds.items()})
    for dtype in (torch.bfloat16, torch.float32, torch.float16):
        x, dy = torch.randn(2, BYTES // dtype.itemsize, dtype=dtype, device=DEVICE)
        # The compiler writes the same kernels for both 16-bit types, and takes seconds for each.
        compiles = not eager and dtype != torch.float16
        for name in filter(JOBS.__contains__, names):
            for job in JOBS[name](x, dy):
                yield _cell(job, x, threads, compiles)


def _share_of_copy(cell: Cell) -> float:
    return cell.seconds[COPY] / cell.seconds[OURS]


def _entries(cell: Cell) -> list[str]:
    ours, share = cell.seconds[OURS], _share_of_copy(cell)
    peers = (cell.seconds.get(peer) for peer in PEER_TITLES)
    ratios = (f"{seconds / ours:.2f}×" if seconds else "" for seconds in peers)
    return [cell.row, f"{ours * 1e6:.0f}", f"{share:.0%}" if share else "", *ratios]


def _summary(label: str, group: list[Cell]) -> list[str]:
    shares = [share for cell in group if (share := _share_of_copy(cell))]
    row = (
        [label, f"{statistics.median(shares):.0%}", f"{min(shares):.0%}"]
        if shares
        else [label, "", ""]
    )
    for peer in PEER_TITLES:
        ratios = [c.seconds[peer] / c.seconds[OURS] for c in group if peer in c.seconds]
        row.append(
            f"{statistics.geometric_mean(ratios):.2f}× ({min(ratios):.2f}×)" if ratios else ""
        )
    return row


def report(measured: list[Cell]) -> str:
    groups: dict[str, list[Cell]] = {}
    by_type: dict[str, list[Cell]] = {}
    titles = {HOST_TIME: "the host's time for a call, in µs", MODEL: "a Llama-shaped training step"}
    for cell in (cell for cell in measured if cell.table not in titles):
        is_activation = cell.row.split()[0] in nl.ACTIVATIONS
        kind = "activations" if is_activation else "layers"
        groups.setdefault(f"{kind}, {cell.table}", []).append(cell)
        by_type.setdefault(cell.table, []).append(cell)
    against = [f"against {title}" for title in PEER_TITLES.values()]
    summary = [
        markdown_table(
            ["", "of a copy's bandwidth: median", "least", *against],
            (_summary(*group) for group in sorted(groups.items())),
        ),
        "A ratio is the geometric mean of the peer's time over nonlin's, with the worst cell's "
        "in brackets.",
    ]
    for table, title in titles.items():
        if rows := [
            [c.row, *(f"{c.seconds[name]:.1f}" for name in (OURS, "torch"))]
            for c in measured
            if c.table == table
        ]:
            summary.append(markdown_table([title, "nonlin", "PyTorch"], rows))
    heads = ["µs", "of a copy's bandwidth", *against]
    tables = [markdown_table([dtype, *heads], map(_entries, of)) for dtype, of in by_type.items()]
    machine = f"{torch.cuda.get_device_name()}, torch {torch.__version__}."
    return "\n\n".join(["## GPU", machine, *summary, *tables]) + "\n"
