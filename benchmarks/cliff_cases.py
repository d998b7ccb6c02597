"""The cases of the search for cliffs. Each changes one or two things about a usual call."""

import functools
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import product
from typing import Any

import activations
import layer_peers
import ml_dtypes
import nonlin as nl
import numpy as np
from activation_peers import PEERS
from cells import Job
from shapes import Shape


@dataclass(frozen=True)
class Form:
    """The type, layout and scale of a case's arrays."""

    name: str = ""
    dtype: Any = np.float32
    layout: Callable[[Any], Any] = np.asarray
    scale: float = 1

    def of(self, array: Any) -> Any:
        return self.layout(array.astype(self.dtype, order="C"))


@dataclass(frozen=True)
class Case:
    function: str
    details: Sequence[object]
    #: Takes the number of threads. A case has no arrays until then.
    job: Callable[[int], Job]

    @property
    def row(self) -> str:
        return ", ".join(filter(None, map(str, self.details)))


PLAIN = Form()
TYPES = [Form(t.__name__, t) for t in (np.float64, np.float16, ml_dtypes.bfloat16)]
TRANSPOSED = Form("transposed", layout=np.asfortranarray)
STRIDED = Form("every other element", layout=lambda a: a.repeat(2, -1)[..., ::2])
SLICED = Form("half of each row", layout=lambda a: np.concatenate([a, a], -1)[..., : a.shape[-1]])
CHANNELS_LAST = Form(
    "channels-last", layout=lambda a: np.moveaxis(np.moveaxis(a, 1, -1).copy(), -1, 1)
)
LAYOUTS = [TRANSPOSED, STRIDED, SLICED]
SCALES = [Form(f"times {scale:g}", scale=scale) for scale in (1e-20, 10, 1e6)]

#: Rows of these lengths run along memory, and so many rows lie side by side.
COUNTS = (1, 2, 3, 5, 8, 17, 33, 65, 130, 1000, 4096, 70001)
ELEMENTS = 1 << 20
IMAGES = [(8, 2, 256, 256), (4, 21, 100, 100), (64, 300, 7, 7), (4096, 64, 2, 2), (16, 4096, 4, 3)]
ROWS: list[tuple[Shape, int, Form]] = [
    *(((ELEMENTS // n, n), axis, PLAIN) for n in COUNTS for axis in (1, 0)),
    *(((n, ELEMENTS // n), 0, PLAIN) for n in (1, 2, 5)),
    *((shape, 1, form) for shape in IMAGES for form in (PLAIN, CHANNELS_LAST)),
    *product([(1000, 1000), (100000, 10)], (1, 0), TYPES + LAYOUTS),
    *product([(1000, 1000)], (1, 0), SCALES),
]
LOSSES: list[tuple[Shape, Form]] = [
    *(((ELEMENTS // n, n), PLAIN) for n in COUNTS[1:]),
    *product(IMAGES, (PLAIN, CHANNELS_LAST)),
    *product([(1000, 1000), IMAGES[0]], TYPES + LAYOUTS + SCALES),
]
LRN: list[tuple[Shape, Form]] = [
    *product([*IMAGES, (16, 3, 128, 128), (4096, 256, 1, 1)], (PLAIN, CHANNELS_LAST)),
    *product([(8, 96, 27, 27)], TYPES + LAYOUTS + SCALES),
]
#: (batch, M, N, K).
BILINEAR: list[tuple[Shape, Form]] = [
    *(((batch, 256, 256, 64), PLAIN) for batch in (1, 2, 4, 8, 16, 31, 33)),
    *product([(1, 2048, 2048, 1), (8, 1100, 1100, 3), (64, 1100, 1100, 2)], [PLAIN]),
    *product([(4, 16, 16, 4096), (20000, 4, 4, 4), (256, 2, 512, 32), (256, 512, 2, 32)], [PLAIN]),
    *product([(2, 256, 256, 32), (128, 64, 64, 32)], TYPES + LAYOUTS),
]
#: (M, K, N). Each factor is taken in both orders, as the gradients take them.
MATMUL: list[tuple[Shape, Form]] = [
    *(((m, 2048, 2048), PLAIN) for m in (1, 2, 4, 8, 16, 32)),
    *product([(2048, 2048, 1), (2048, 2048, 5), (2048, 1, 2048), (2048, 4, 2048)], [PLAIN]),
    *product([(1, 1 << 20, 1), (4, 1 << 17, 4), (100000, 8, 8), (400, 400, 400)], [PLAIN]),
    *product([(1, 1024, 2048), (200, 200, 200)], TYPES),
]
ACTIVATION_SHAPE = (512, 512)
#: The types and layouts share their code, so a cheap function and a costly one stand for all.
ACTIVATIONS_IN_EVERY_FORM = ("relu", "gelu")


@functools.cache
def _samples(seed: int) -> Any:
    return np.random.default_rng(seed).standard_normal(1 << 23, np.float32)


def _normal(shape: Shape, scale: float = 1, seed: int = 0) -> Any:
    return _samples(seed)[: math.prod(shape)].reshape(shape) * np.float32(scale)


def softmax_cases(name: str) -> Iterator[Case]:
    log = name == "log_softmax"

    def forward(shape: Shape, axis: int, form: Form, threads: int) -> Job:
        return layer_peers.softmax(form.of(_normal(shape, form.scale)), axis, threads, log=log)

    def backward(shape: Shape, axis: int, form: Form, threads: int) -> Job:
        y, dy = getattr(nl, name)(_normal(shape, form.scale), axis), _normal(shape, seed=1)
        return layer_peers.softmax_backward(form.of(dy), form.of(y), axis, log=log)

    for shape, axis, form in ROWS:
        details = shape, f"axis {axis}", form.name
        yield Case(name, details, partial(forward, shape, axis, form))
        yield Case(f"{name} backward", details, partial(backward, shape, axis, form))


def loss_cases(name: str) -> Iterator[Case]:
    def job(make: Callable[..., Job], shape: Shape, form: Form, dense: bool, threads: int) -> Job:
        target = np.random.default_rng(0).integers(shape[1], size=shape[:1] + shape[2:])
        if dense:
            target = form.of(nl.softmax(_normal(shape, seed=1), 1))
        return make(form.of(_normal(shape, form.scale)), target)

    jobs: dict[str, Callable[..., Job]] = {
        name: layer_peers.cross_entropy,
        f"{name} with its gradient": layer_peers.cross_entropy_with_gradient,
    }
    for (shape, form), (function, make) in product(LOSSES, jobs.items()):
        for dense in (False, True) if form is PLAIN else (False,):
            details = shape, "probabilities" * dense, form.name
            yield Case(function, details, partial(job, make, shape, form, dense))


def lrn_cases(name: str) -> Iterator[Case]:
    def forward(shape: Shape, form: Form, threads: int) -> Job:
        return layer_peers.lrn(form.of(_normal(shape, form.scale)), threads)

    def backward(shape: Shape, form: Form, threads: int) -> Job:
        dy, x = _normal(shape, seed=1), _normal(shape, form.scale)
        return layer_peers.lrn_backward(form.of(dy), form.of(x))

    for shape, form in LRN:
        yield Case(name, (shape, form.name), partial(forward, shape, form))
        yield Case(f"{name} backward", (shape, form.name), partial(backward, shape, form))


def bilinear_cases(name: str) -> Iterator[Case]:
    def job(sizes: Shape, form: Form, is_backward: bool, threads: int) -> Job:
        b, m, n, k = sizes
        weight = _normal((k, m, n), (m * n) ** -0.5, seed=2)
        layer = map(form.of, (_normal((b, m)), _normal((b, n), seed=1), weight, _normal((k,))))
        if is_backward:
            return layer_peers.bilinear_backward(form.of(_normal((b, k), b**-0.5, 3)), *layer)
        return layer_peers.bilinear(*layer)

    for sizes, form in BILINEAR:
        yield Case(name, (sizes, form.name), partial(job, sizes, form, False))
        yield Case(f"{name} backward", (sizes, form.name), partial(job, sizes, form, True))


def matmul_cases(name: str) -> Iterator[Case]:
    def job(sizes: Shape, form: Form, left: Form, right: Form, threads: int) -> Job:
        m, k, n = sizes
        a, b = form.of(_normal((m, k))), form.of(_normal((k, n), k**-0.5, seed=1))
        return layer_peers.matmul(left.layout(a), right.layout(b))

    orders = {
        "a @ b": (PLAIN, PLAIN),
        "a @ b.T": (PLAIN, TRANSPOSED),
        "a.T @ b": (TRANSPOSED, PLAIN),
    }
    for (sizes, form), (order, layouts) in product(MATMUL, orders.items()):
        yield Case(name, (sizes, order, form.name), partial(job, sizes, form, *layouts))
    for sizes, form in product([(1, 1024, 2048), (200, 200, 200)], (STRIDED, SLICED)):
        yield Case(name, (sizes, "a @ b", form.name), partial(job, sizes, PLAIN, form, form))


def activation_cases(name: str) -> Iterator[Case]:
    def job(form: Form, is_backward: bool, threads: int) -> Job:
        x = form.of(PEERS[name].domain(_normal(ACTIVATION_SHAPE, form.scale)))
        if is_backward:
            return activations.backward(name, x, form.of(_normal(x.shape, seed=1)), form.of)
        return activations.forward(name, x, threads)

    for form in SCALES + (TYPES + LAYOUTS) * (name in ACTIVATIONS_IN_EVERY_FORM):
        yield Case(name, (form.name,), partial(job, form, False))
        yield Case(f"{name} backward", (form.name,), partial(job, form, True))


FAMILIES: dict[str, Callable[[str], Iterator[Case]]] = {
    "softmax": softmax_cases,
    "log_softmax": softmax_cases,
    "cross_entropy": loss_cases,
    "lrn": lrn_cases,
    "bilinear": bilinear_cases,
    "matmul": matmul_cases,
    **dict.fromkeys(nl.ACTIVATIONS, activation_cases),
}
