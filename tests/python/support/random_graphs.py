"""Seeded random functions of a few shared inputs, which use every kind of op."""

import nonlin as nl
import numpy as np

ROWS, COLUMNS = 4, 5
SHAPES = [
    (ROWS, COLUMNS),
    (ROWS, COLUMNS),
    (COLUMNS,),
    (ROWS, 1),
    (),
    (COLUMNS, COLUMNS),
    (COLUMNS,) * 3,
]
SMOOTH = ["tanh", "sigmoid", "gelu", "swish", "mish", "softplus", "sin", "atan", "identity", "axpb"]


def random_inputs(seed, dtype=np.float64):
    rng = np.random.default_rng(seed)
    return [np.array(rng.normal(size=shape) * 0.7, dtype) for shape in SHAPES]


def random_function(seed, device):
    labels = nl.Tensor(np.arange(ROWS) % COLUMNS, device=device)

    def function(a, b, row, column, number, matrix, cube):
        rng = np.random.default_rng(seed)
        pool = [a, b]

        def pick(options=pool):
            return options[max(rng.integers(len(options), size=2))]

        def operand():
            return pick([0.3, row, column, number, pick(), pick()])

        def axis():
            return int(rng.integers(2))

        steps = [
            lambda: pick() + operand(),
            lambda: operand() - pick(),
            lambda: pick() * operand(),
            lambda: operand() / (nl.square(pick()) + 1),
            lambda: -pick(),
            lambda: getattr(nl, rng.choice(SMOOTH))(pick()),
            lambda: nl.tanh(nl.sin(pick() * 2)),
            lambda: pick() @ matrix.T,
            lambda: pick().T.reshape(ROWS, -1),
            lambda: pick() - pick().mean(axis(), keepdims=True),
            lambda: pick() * pick().sum(0),
            lambda: nl.softmax(pick(), axis()),
            lambda: nl.log_softmax(pick().T, axis()).T,
            lambda: nl.lrn(pick(), 3, 1.0, axis=axis()),
            lambda: nl.bilinear(pick(), pick(), cube, row, activation=rng.choice(SMOOTH)),
            lambda: pick() * nl.cross_entropy(pick(), labels),
            lambda: pick() + nl.cross_entropy(pick(), nl.softmax(pick()), axis=0, reduction="none"),
            lambda: nl.tanh(scratch := pick() * 2, out=scratch),
        ]
        for _ in range(14):
            pool.append(steps[rng.integers(len(steps))]())
        return (nl.atan(pool[-1]) + nl.atan(pool[-2]) * nl.atan(pick())).mean()

    return function
