"""One record for each activation. They drive all the generic tests.

A formula takes an arithmetic `m` (see arithmetic.py), the input, and the parameters by position.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass, field

INF, PI = math.inf, math.pi


@dataclass(frozen=True)
class Record:
    name: str
    saves: str | None
    value: Callable
    first: Callable
    second: Callable = lambda m, x, *params: 0 * x
    defaults: dict = field(default_factory=dict)
    #: Other parameters to test, and ones that must raise ValueError, each by position.
    variants: tuple = ()
    refused: tuple = ()
    #: Parameters that reach a kernel which the defaults do not. tools/sweep gives them every input.
    swept: tuple = ()
    #: The derivative as a function of y, and the derivative of that, off the flat parts.
    from_y: tuple[Callable, Callable] | None = None
    #: Inputs to test with their neighbours: kinks, poles, and where a kernel changes method.
    marks: Callable = lambda *params: ()
    #: What multiplies x on its way into the curve. The samples are spread to suit it.
    gain: Callable = lambda *params: 1
    #: An input on a flat part, under the defaults.
    flat_at: float | None = None
    #: What the value never leaves.
    range: Callable = lambda *params: (-INF, INF)
    #: Only selects or rounds.
    exact: bool = False
    #: Has no limit at infinity.
    periodic: bool = False
    #: Where the derivative of an order has an absolute allowance, since it crosses zero.
    crosses_zero: Callable = lambda order, x, *params: False
    #: The backward needs nothing, under these parameters.
    reads_nothing: Callable = lambda *params: False


def constant(c):
    return lambda m, x, *params: 0 * x + c


def clip(m, x, low, high):
    return m.where(x < low, low, m.where(x > high, high, x))


def inside(m, x, low, high, slope=1):
    return m.where((x > low) & (x < high), slope, 0)


def sigmoid(m, x):
    return 1 / (1 + m.exp(-x))


def sigmoid1(m, x):
    return sigmoid(m, x) * sigmoid(m, -x)


def sigmoid2(m, x):
    return -sigmoid1(m, x) * m.tanh(x / 2)


def softplus(m, x):
    return m.where(x > 0, x, 0) + m.log1p(m.exp(-abs(x)))


def sqrt_softplus(order):
    def formula(m, x):
        root, slope = m.sqrt(softplus(m, x)), sigmoid(m, x)
        first = slope * m.inverse(2 * root)
        second = first * (sigmoid(m, -x) - first * m.inverse(root))
        # There softplus is e^x to 43 digits, and further out float64 has no room for it.
        return m.where(x < -100, m.exp(-abs(x) / 2) / 2**order, (root, first, second)[order])

    return formula


def tanh1(m, x):
    return 4 * sigmoid1(m, 2 * x)


def tanh2(m, x):
    return 8 * sigmoid2(m, 2 * x)


def normal_cdf(m, x):
    return m.erfc(-x / m.sqrt(m.number(2))) / 2


def normal_pdf(m, x):
    return m.exp(-x * x / 2) / m.sqrt(2 * m.pi)


def elu(m, x, alpha):
    return m.where(x > 0, x, alpha * m.expm1(-abs(x)))


def elu1(m, x, alpha):
    return m.where(x > 0, 1, alpha * m.exp(-abs(x)))


def elu2(m, x, alpha):
    return m.where(x > 0, 0, alpha * m.exp(-abs(x)))


def selu(formula):
    scale, alpha = "1.0507009873554804934", "1.6732632423543772848"
    return lambda m, x: m.number(scale) * formula(m, x, m.number(alpha))


def celu(order):
    def formula(m, x, alpha):
        t = -abs(x) / alpha
        curve = m.exp(t) / alpha ** (order - 1) if order else alpha * m.expm1(t)
        return m.where(x > 0, (x, 1, 0)[order], curve)

    return formula


def one_sided_inverse(m, x):
    """1 / x where x is not negative, with +inf at both zeros."""
    return m.inverse(m.sqrt(x) ** 2)


def logit1(m, x):
    return one_sided_inverse(m, x * (1 - x))


def log1mexp(m, x):
    return m.where(x < 1, m.log(-m.expm1(-x)), m.log1p(-m.exp(-x)))


def log1mexp1(m, x):
    return one_sided_inverse(m, m.expm1(x))


def erf1(m, x):
    return 2 * m.exp(-x * x) / m.sqrt(m.pi)


def gated(gate):
    """x g(x) and its derivatives by the product rule, from g and its own."""
    return (
        lambda m, x, *p: x * gate(m, x, *p)[0],
        lambda m, x, *p: (lambda g: g[0] + x * g[1])(gate(m, x, *p)),
        lambda m, x, *p: (lambda g: 2 * g[1] + x * g[2])(gate(m, x, *p)),
    )


def near_gate(order, x, beta=1):
    return (order > 0) & (abs(beta * x) <= 3.5)


def gelu_gate(m, x):
    return normal_cdf(m, x), normal_pdf(m, x), -x * normal_pdf(m, x)


def gelu_tanh_gate(m, x):
    k, c = 2 * m.sqrt(2 / m.pi), m.number("0.044715")
    t, t1, t2 = k * (x + c * x**3), k * (1 + 3 * c * x * x), 6 * k * c * x
    return sigmoid(m, t), sigmoid1(m, t) * t1, sigmoid2(m, t) * t1 * t1 + sigmoid1(m, t) * t2


def swish_gate(m, x, beta):
    return sigmoid(m, beta * x), beta * sigmoid1(m, beta * x), beta * beta * sigmoid2(m, beta * x)


def mish_gate(m, x):
    s, s1 = softplus(m, x), sigmoid(m, x)
    return m.tanh(s), tanh1(m, s) * s1, tanh2(m, s) * s1 * s1 + tanh1(m, s) * sigmoid1(m, x)


def power(m, x, p, order=0):
    """The derivative of x^p of this order."""
    factor = (1, p, p * (p - 1))[order]
    if factor == 0:
        return 0 * x
    # Not x^(p - order): in float64 that exponent is rounded, and loses its parity.
    return factor * m.where(x == 0, m.power(x, p - order), m.power(x, p) * m.inverse(x) ** order)


def rounded(m, x, ties):
    return m.rint(x) if ties == "even" else m.sign(x) * m.floor(abs(x) + 0.5)


def inverse_root(m, x):
    return abs(m.inverse(m.sqrt(x)))  # The domain has one side, for -0 too.


def asin1(m, x):
    return m.inverse(m.sqrt((1 - x) * (1 + x)))


def always(*params):
    return True


def symmetric(threshold):
    return -threshold, threshold


ONE, ZERO = constant(1), constant(0)
THRESHOLDS = ((0.0,), (0.1,), (3.0,), (INF,))
GAINS = ((1.702,), (0.1,), (37.0,), (1e-30,), (1e30,), (2e-38,), (3e38,))
EXPONENTS = (0, 2, 3, 0.5, -1, -0.5, -2, 4, 5, -3, 1.5, 0.1, 1 / 3, -2.7, 1.001, 1e-9, 40.5, 1001)
QUARTER_TURNS = tuple(k * PI / 2 for k in (1, -2, 3, 4, 29, 161, 322, 33433, 66866, 204551, 10**8))
HALVES = (0.5, -0.5, 1.5, 2.5, -2.5, 2.0**22 + 0.5, 2.0**23 + 1, 2.0**51 + 0.5, 2.0**52 + 1)

# fmt: off
RECORDS = (
    Record("identity", None, lambda m, x: x, ONE, exact=True, reads_nothing=always),
    Record(
        "axpb", "x",
        lambda m, x, a, p, b: a * power(m, x, p) + b,
        lambda m, x, a, p, b: a * power(m, x, p, 1),
        lambda m, x, a, p, b: a * power(m, x, p, 2),
        {"a": 1.0, "p": 1.0, "b": 0.0},
        variants=((-0.7, 1, 3.3), (0, 1, 2), (2, 0, 3), (0.3, 2, -5), (1.9, 3, -1.1), (1, 3, 0),
                  (-1.3, 0.7, 1.9), (3, -1, 0), (1e-35, 2, 0), (1e30, -2.5, 1e-30),
                  (1e-30, 7, -3e38), (0, 3, 2)),
        swept=((-1.3, 0.7, 1.9),),
        marks=lambda *params: (1, -1), reads_nothing=lambda a, p, b: p in (0, 1),
    ),
    Record(
        "relu", "y", lambda m, x: m.where(x > 0, x, 0), lambda m, x: m.where(x > 0, 1, 0),
        from_y=(ONE, ZERO), flat_at=-1, exact=True, range=lambda: (0, INF),
    ),
    Record(
        "relu6", "y", lambda m, x, t: clip(m, x, 0, t), lambda m, x, t: inside(m, x, 0, t),
        defaults={"threshold": 6.0}, variants=THRESHOLDS, refused=((-1.0,),), from_y=(ONE, ZERO),
        marks=symmetric, flat_at=7, exact=True, range=lambda t: (0, t),
    ),
    Record(
        "brelu", "x", clip, inside, defaults={"t_min": 0.0, "t_max": 24.0},
        variants=((-1.1, 0.3), (2.0, 2.0), (-INF, 1.0), (-INF, INF)), refused=((2.0, 1.0),),
        marks=lambda *ends: ends, flat_at=25, exact=True, range=lambda *ends: ends,
    ),
    Record(
        "leaky_relu", "x", lambda m, x, a: m.where(x >= 0, x, a * x),
        lambda m, x, a: m.where(x >= 0, 1, a),
        defaults={"alpha": 0.01}, variants=((0.0,), (-2.0,), (3.0,), (1e30,)),
    ),
    Record(
        "thresholded_relu", "x", lambda m, x, t: m.where(x > t, x, 0),
        lambda m, x, t: m.where(x > t, 1, 0),
        defaults={"threshold": 1.0}, variants=(*THRESHOLDS, (-1.5,), (-INF,)),
        marks=symmetric, flat_at=0.5, exact=True,
    ),
    Record(
        "elu", "x", elu, elu1, elu2, {"alpha": 1.0},
        variants=((0.0,), (-2.0,), (0.3,), (3e38,), (1e-30,)),
        range=lambda alpha: (min(-alpha, 0), INF),
    ),
    Record("selu", "x", selu(elu), selu(elu1), selu(elu2)),
    Record(
        "celu", "x", *map(celu, range(3)), {"alpha": 1.0},
        variants=(*GAINS, (-0.7,), (-1e-30,), (-3e38,), (1e-42,)), refused=((0.0,),),
        swept=((-0.7,),), gain=lambda alpha: 1 / alpha,
        range=lambda alpha: (-alpha if alpha > 0 else -INF, INF),
    ),
    Record(
        "squared_relu", "x", lambda m, x: m.where(x > 0, x * x, 0),
        lambda m, x: m.where(x > 0, 2 * x, 0), lambda m, x: m.where(x > 0, 2, 0), flat_at=-1,
        range=lambda: (0, INF),
    ),
    Record("gelu", "x", *gated(gelu_gate), crosses_zero=near_gate),
    Record("gelu_tanh", "x", *gated(gelu_tanh_gate), crosses_zero=near_gate),
    Record(
        "swish", "x", *gated(swish_gate), {"beta": 1.0}, variants=(*GAINS, (0.0,), (-1.3,)),
        swept=((1.702,),), gain=lambda beta: beta, crosses_zero=near_gate,
    ),
    Record("mish", "x", *gated(mish_gate), crosses_zero=near_gate),
    Record(
        "hard_swish", "x", lambda m, x: x * clip(m, x + 3, 0, 6) / 6,
        lambda m, x: m.where(x >= 3, 1, inside(m, x, -3, 3, (2 * x + 3) / 6)),
        lambda m, x: inside(m, x, -3, 3, m.number(1) / 3),
        marks=lambda: (-3, -1.5, 3), flat_at=-4, crosses_zero=near_gate,
    ),
    Record(
        "sigmoid", "y", sigmoid, sigmoid1, sigmoid2,
        from_y=(lambda m, y: y * (1 - y), lambda m, y: 1 - 2 * y), range=lambda: (0, 1),
    ),
    Record(
        "logsigmoid", "x", lambda m, x: -softplus(m, -x), lambda m, x: sigmoid(m, -x),
        lambda m, x: -sigmoid1(m, x), range=lambda: (-INF, 0),
    ),
    Record(
        "hard_sigmoid", "y", lambda m, x, s, o: clip(m, s * x + o, 0, 1),
        lambda m, x, s, o: inside(m, s * x, -o, 1 - o, s),
        defaults={"slope": 0.2, "offset": 0.5},
        variants=((1 / 6, 0.5), (-0.3, 0.1), (0.0, 0.5), (0.4, 0.0), (0.4, 1.0), (7.0, -3.3)),
        from_y=(lambda m, y, s, o: 0 * y + s, ZERO),
        marks=lambda s, o: (-o / s, (1 - o) / s) if s else (), flat_at=3, range=lambda s, o: (0, 1),
    ),
    Record(
        "tanh", "y", lambda m, x: m.tanh(x), tanh1, tanh2,
        from_y=(lambda m, y: (1 - y) * (1 + y), lambda m, y: -2 * y), range=lambda: (-1, 1),
    ),
    Record(
        "stanh", "x", lambda m, x, a, b: b * m.tanh(a * x),
        lambda m, x, a, b: a * b * tanh1(m, a * x), lambda m, x, a, b: a * a * b * tanh2(m, a * x),
        {"scale_a": 2 / 3, "scale_b": 1.7159},
        variants=((-1.1, 0.9), (0.0, 2.0), (2.0, 0.0), (1e-30, -1e30), (1e25, 1e25), (3e38, 1e-38)),
        gain=lambda a, b: a, range=lambda a, b: symmetric(abs(b)),
    ),
    Record(
        "softsign", "x", lambda m, x: x / (1 + abs(x)), lambda m, x: 1 / (1 + abs(x)) ** 2,
        lambda m, x: -2 * m.sign(x) / (1 + abs(x)) ** 3, range=lambda: (-1, 1),
    ),
    Record(
        "softplus", "x", lambda m, x, b: softplus(m, b * x) / b, lambda m, x, b: sigmoid(m, b * x),
        lambda m, x, b: b * sigmoid1(m, b * x), {"beta": 1.0}, variants=GAINS,
        refused=((0.0,), (-1.0,)), swept=((1.702,),), gain=lambda beta: beta,
        range=lambda beta: (0, INF),
    ),
    Record(
        "sqrt_softplus", "x", *map(sqrt_softplus, range(3)), range=lambda: (0, INF),
        gain=lambda: 0.5, crosses_zero=lambda order, x: (order == 2) & (x >= 0) & (x <= 2),
    ),
    Record(
        "soft_relu", "y", lambda m, x, t: softplus(m, clip(m, x, -t, t)),
        lambda m, x, t: inside(m, x, -t, t, sigmoid(m, x)),
        lambda m, x, t: inside(m, x, -t, t, sigmoid1(m, x)),
        {"threshold": 40.0}, variants=THRESHOLDS, refused=((-1.0,),),
        from_y=(lambda m, y, t: -m.expm1(-y), lambda m, y, t: m.exp(-y)),
        marks=symmetric, flat_at=-41, range=lambda t: (0, INF),
    ),
    Record(
        "tanh_shrink", "x", lambda m, x: m.minus_tanh(x), lambda m, x: m.tanh(x) ** 2,
        lambda m, x: -tanh2(m, x), marks=lambda: (-1, 1),
    ),
    Record(
        "hard_shrink", "x", lambda m, x, t: m.where(abs(x) > t, x, 0),
        lambda m, x, t: m.where(abs(x) > t, 1, 0), defaults={"threshold": 0.5},
        variants=THRESHOLDS, refused=((-1.0,),), marks=symmetric, flat_at=0.25, exact=True,
    ),
    Record(
        "softshrink", "x", lambda m, x, t: m.where(abs(x) > t, m.sign(x) * (abs(x) - t), 0),
        lambda m, x, t: m.where(abs(x) > t, 1, 0), defaults={"threshold": 0.5},
        variants=THRESHOLDS, refused=((-1.0,),), marks=symmetric, flat_at=0.25,
    ),
    Record(
        "exp", "y", *[lambda m, x: m.exp(x)] * 3, from_y=(lambda m, y: y, ONE),
        marks=lambda: (88.72283, -87.33654, 709.782712893384, -708.396418532264),
        range=lambda: (0, INF),
    ),
    Record(
        "sqrt", "y", lambda m, x: m.sqrt(x), lambda m, x: inverse_root(m, x) / 2,
        lambda m, x: -inverse_root(m, x) ** 3 / 4,
        from_y=(lambda m, y: m.inverse(2 * abs(y)), lambda m, y: -m.inverse(2 * y * y)),
    ),
    Record(
        "rsqrt", "y", lambda m, x: m.inverse(m.sqrt(x)), lambda m, x: -inverse_root(m, x) ** 3 / 2,
        lambda m, x: 3 * inverse_root(m, x) ** 5 / 4,
        from_y=(lambda m, y: -(abs(y) ** 3) / 2, lambda m, y: -3 * y * y / 2),
    ),
    Record(
        "reciprocal", "y", lambda m, x: m.inverse(x), lambda m, x: -m.inverse(x * x),
        lambda m, x: 2 * m.inverse(x**3), from_y=(lambda m, y: -y * y, lambda m, y: -2 * y),
    ),
    Record(
        "log", "x", lambda m, x: m.log(x), one_sided_inverse,
        lambda m, x: -one_sided_inverse(m, x) ** 2, marks=lambda: (0.75, 1, 1.5),
    ),
    Record(
        "log1p", "x", lambda m, x: m.log1p(x), lambda m, x: one_sided_inverse(m, 1 + x),
        lambda m, x: -one_sided_inverse(m, 1 + x) ** 2, marks=lambda: (-1, -0.25, 0.5, 2.0**90),
    ),
    Record(
        "expm1", "x", lambda m, x: m.expm1(x), *[lambda m, x: m.exp(x)] * 2,
        marks=lambda: (0.34657359, -0.34657359, 88.72283, 709.782712893384),
        range=lambda: (-1, INF),
    ),
    Record(
        "logit", "x", lambda m, x: m.log(x) - m.log1p(-x), logit1,
        lambda m, x: (2 * x - 1) * logit1(m, x) ** 2,
        marks=lambda: (0.25, 0.375, 0.41421356, 0.5, 0.58578644, 1),
    ),
    Record(
        "log1mexp", "x", log1mexp, log1mexp1,
        lambda m, x: -log1mexp1(m, x) * (1 + log1mexp1(m, x)),
        marks=lambda: (0.34657359, 1.38629436), range=lambda: (-INF, 0),
    ),
    Record(
        "erf", "x", lambda m, x: m.erf(x), erf1, lambda m, x: -2 * x * erf1(m, x),
        marks=lambda: (3.9004288, 4, 6), range=lambda: (-1, 1),
    ),
    Record("square", "x", lambda m, x: x * x, lambda m, x: 2 * x, constant(2)),
    Record("abs", "x", lambda m, x: abs(x), lambda m, x: m.sign(x), flat_at=0, exact=True),
    Record(
        "sin", "x", lambda m, x: m.sin(x), lambda m, x: m.cos(x), lambda m, x: -m.sin(x),
        marks=lambda: (*QUARTER_TURNS, 2**17, 2**30), range=lambda: (-1, 1), periodic=True,
    ),
    Record(
        "cos", "x", lambda m, x: m.cos(x), lambda m, x: -m.sin(x), lambda m, x: -m.cos(x),
        marks=lambda: (*QUARTER_TURNS, 2**17, 2**30), range=lambda: (-1, 1), periodic=True,
    ),
    Record(
        "asin", "x", lambda m, x: m.asin(x), asin1, lambda m, x: x * asin1(m, x) ** 3,
        marks=lambda: (-1, -0.5, 0.5, 1),
    ),
    Record(
        "acos", "x", lambda m, x: m.acos(x), lambda m, x: -asin1(m, x),
        lambda m, x: -x * asin1(m, x) ** 3, marks=lambda: (-1, -0.5, 0.5, 1),
        range=lambda: (0, PI),
    ),
    Record(
        "atan", "x", lambda m, x: m.atan(x), lambda m, x: 1 / (1 + x * x),
        lambda m, x: -2 * x / (1 + x * x) ** 2, marks=lambda: (-1, 1),
        range=lambda: symmetric(PI / 2),
    ),
    Record(
        "pow", "x", power, lambda m, x, p: power(m, x, p, 1), lambda m, x, p: power(m, x, p, 2),
        {"factor": 1.0}, variants=tuple((p,) for p in EXPONENTS), swept=((-2.7,),),
        marks=lambda p: (1, -1, 0.75, 1.5), reads_nothing=lambda p: p == 0,
    ),
    Record("ceil", None, lambda m, x: m.ceil(x), ZERO, marks=lambda: HALVES, flat_at=0.5,
           exact=True, reads_nothing=always),
    Record("floor", None, lambda m, x: m.floor(x), ZERO, marks=lambda: HALVES, flat_at=0.5,
           exact=True, reads_nothing=always),
    Record(
        "round", None, rounded, ZERO, defaults={"ties": "even"}, variants=(("away",),),
        refused=(("up",),), swept=(("away",),), marks=lambda ties: HALVES, flat_at=0.25,
        exact=True, reads_nothing=always,
    ),
)
# fmt: on


@dataclass(frozen=True)
class Case:
    """A record with one choice of parameters."""

    record: Record
    args: tuple

    @property
    def params(self):
        return dict(zip(self.record.defaults, self.args, strict=True))

    def __str__(self):
        args = (arg if isinstance(arg, str) else f"{arg:.4g}" for arg in self.args)
        return f"{self.record.name}({','.join(args)})"


DEFAULT_CASES = [Case(record, tuple(record.defaults.values())) for record in RECORDS]
CASES = DEFAULT_CASES + [Case(record, args) for record in RECORDS for args in record.variants]
