"""The CUDA backend against a device copy, PyTorch and cuDNN, on arrays of 256 MiB."""

import statistics
import time
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import nonlin as nl
import torch
from activation_peers import PEERS
from cells import COPY, Cell
from report import Report, lost_cells, markdown_table, mean
from timing import OURS, Call
from torch.nn import functional as F

DEVICE, BYTES = "cuda", 256 << 20
ROW_LENGTHS = [32, 128, 1000, 1024, 4096, 32768, 50257, 1 << 20]
NAMES = [*nl.ACTIVATIONS, "softmax", "cross_entropy", "lrn", "bilinear"]
_ROUNDS, _CALLS = 5, 10

#: The row, how many arrays of the result's size it moves (0 if that says nothing), and the calls.
Job = tuple[str, int, Call, Call | None]


def seconds_per_call(calls: dict[str, Call]) -> dict[str, float]:
    def burst(call: Call) -> float:
        call()
        torch.get_device_module(DEVICE).synchronize()
        start = time.perf_counter()
        for _ in range(_CALLS):
            call()
        torch.get_device_module(DEVICE).synchronize()
        return (time.perf_counter() - start) / _CALLS

    rounds = [{name: burst(call) for name, call in calls.items()} for _ in range(_ROUNDS)]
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


def autograd_call(function: Callable[..., Any], dy: Any, x: Any) -> Call:
    leaf = x.detach().requires_grad_()
    y = function(leaf)
    return lambda: torch.autograd.grad(y, leaf, dy, retain_graph=True)[0]


def activation_jobs(name: str, x: Any, dy: Any) -> Iterator[Job]:
    peers = PEERS[name]
    activation = nl.ACTIVATIONS[name].with_params(**peers.params)
    sample = peers.domain(x[: 1 << 16].float().cpu().numpy())
    x = torch.from_numpy(sample).to(x).repeat(len(x) >> 16)
    yield name, 2, partial(activation, x), partial(peers.torch, x) if peers.torch else None
    y = activation(x)
    ours = partial(activation.backward, dy, **({"y": y} if activation.saves == "y" else {"x": x}))
    theirs: Call | None = None
    if peers.torch_backward:
        theirs = partial(peers.torch_backward, dy, x, y)
    elif peers.torch:
        theirs = autograd_call(peers.torch, dy, x)
    yield f"{name} backward", 3 if activation.saves else 0, ours, theirs


def softmax_jobs(x: Any, dy: Any) -> Iterator[Job]:
    for shape in [*((length,) for length in ROW_LENGTHS), (21, 128, 128)]:
        rows, gradient = (cut(array, *shape) for array in (x, dy))
        yield f"softmax {shape}", 2, partial(nl.softmax, rows, 1), partial(torch.softmax, rows, 1)
        y = nl.softmax(rows, 1)
        theirs = partial(torch.ops.aten._softmax_backward_data.default, gradient, y, 1, y.dtype)
        ours = partial(nl.softmax.backward, gradient, y=y, axis=1)
        yield f"softmax backward {shape}", 3, ours, theirs


def cross_entropy_jobs(x: Any, dy: Any) -> Iterator[Job]:
    def ours(logits: Any, labels: Any) -> Any:
        return nl.cross_entropy.value_and_grad(logits, labels)[1]

    def theirs(leaf: Any, labels: Any) -> Any:
        return torch.autograd.grad(F.cross_entropy(leaf, labels), leaf)[0]

    for classes in (1000, 50257):
        logits = cut(x, classes)
        labels = torch.randint(classes, logits.shape[:1], device=DEVICE)
        peer = partial(theirs, logits.detach().requires_grad_(), labels)
        yield f"cross-entropy, {classes} classes", 2, partial(ours, logits, labels), peer


def lrn_jobs(x: Any, dy: Any) -> Iterator[Job]:
    theirs = partial(F.local_response_norm, size=5)
    for shape in ((96, 55, 55), (256, 27, 27)):
        images, gradient = (cut(array, *shape) for array in (x, dy))
        yield f"LRN {shape}", 2, partial(nl.lrn, images), partial(theirs, images)
        ours = partial(nl.lrn.backward, gradient, images)
        yield f"LRN backward {shape}", 3, ours, autograd_call(theirs, gradient, images)


def bilinear_jobs(x: Any, dy: Any) -> Iterator[Job]:
    layer = cut(x, 128)[:1024], cut(dy, 128)[:1024], cut(x, 128, 128)[:64] / 128
    yield (
        "bilinear (1024, 128, 128, 64)",
        0,
        partial(nl.bilinear, *layer),
        partial(F.bilinear, *layer),
    )


def cut(flat: Any, *shape: int) -> Any:
    """As many items of this shape as there is data for."""
    size = torch.Size(shape).numel()
    return flat[: len(flat) // size * size].view(-1, *shape)


LAYERS = {
    "softmax": softmax_jobs,
    "cross_entropy": cross_entropy_jobs,
    "lrn": lrn_jobs,
    "bilinear": bilinear_jobs,
}


def cells(names: list[str], threads: int) -> Iterator[Cell]:
    torch.manual_seed(0)
    for dtype in (torch.float32, torch.bfloat16):
        x, dy = torch.randn(2, BYTES // dtype.itemsize, dtype=dtype, device=DEVICE)
        for name in names:
            for row, arrays, ours, theirs in LAYERS.get(name, partial(activation_jobs, name))(
                x, dy
            ):
                result = ours()
                given = {OURS: ours, "torch": theirs, "cudnn": on_cudnn(ours)}
                calls = {contender: call for contender, call in given.items() if call}
                tolerance = 1e-3 if dtype == torch.float32 else 0.05
                for contender, call in calls.items():
                    agrees = torch.isclose(
                        call(), result, tolerance, tolerance * result.abs().mean().item()
                    )
                    # Conventions differ at kinks, which a 16-bit sample often lands on.
                    if agrees.float().mean() < 1 - 2 * tolerance:
                        row += f" ({contender} DISAGREES)"  # The other cells are still wanted.
                seconds = seconds_per_call(
                    calls | {COPY: partial(torch.empty_like(result).copy_, result)}
                )
                seconds[COPY] *= arrays / 2
                yield Cell(str(dtype).removeprefix("torch."), row, result.numel(), threads, seconds)


def report(measured: list[Cell]) -> Report:
    def entries(cell: Cell) -> list[str]:
        ours, copy = cell.seconds[OURS], cell.seconds[COPY]
        peers = (cell.seconds.get(peer) for peer in ("torch", "cudnn"))
        ratios = (f"{seconds / ours:.2f}×" if seconds else "" for seconds in peers)
        return [cell.row, f"{ours * 1e6:.0f}", f"{copy / ours:.0%}" if copy else "", *ratios]

    heads = ["µs", "of a copy's bandwidth", "against PyTorch", "against cuDNN"]
    by_type = {c.table: [cell for cell in measured if cell.table == c.table] for c in measured}
    tables = [
        markdown_table([dtype, *heads], map(entries, group)) for dtype, group in by_type.items()
    ]
    means = [
        [dtype, f"{mean(raced):.2f}×"]
        for dtype, group in by_type.items()
        if (raced := [cell for cell in group if cell.fastest_peer != COPY])
    ]
    summary = [markdown_table(["", "geometric mean"], means), *lost_cells(measured)]
    machine = f"{torch.cuda.get_device_name()}, torch {torch.__version__}."
    return Report("GPU", machine, summary, "gpu", tables)
