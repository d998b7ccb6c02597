import nonlin as nl
import numpy as np
import pytest
import references
from accuracy import ulp
from arrays import (
    all_bytes,
    assert_close,
    assert_same_bits,
    assert_same_on_any_threads,
    byte_swapped,
    every_type,
    normal,
    random_layout,
    random_shape,
)

INF, NAN = np.inf, np.nan
value_and_grad = nl.cross_entropy.value_and_grad


def random_problem(rng, shape, axis, dtype):
    classes, rows = shape[axis], tuple(np.delete(shape, axis))
    options = {"axis": axis, "reduction": str(rng.choice(["mean", "sum", "none"]))}
    if rng.random() < 0.5:
        options["weight"] = rng.uniform(0.1, 2, classes).astype(dtype)
    if rng.random() < 0.5:
        options["label_smoothing"] = rng.choice([0.125, 1.0])
    if rng.random() < 0.4:
        target = rng.random(shape).astype(dtype)
    else:
        target = np.array(rng.integers(classes, size=rows), rng.choice(["i8", ">i4", "u4"]))
        options["ignore_index"] = classes + 1
        target.flat[1::5] = classes + 1
    return rng.normal(0, 3, shape).astype(dtype), target, options


def assert_matches_reference(logits, target, options):
    dtype = logits.dtype.type
    loss, gradient = references.cross_entropy(logits, target, **options)
    got_loss, got_gradient = value_and_grad(logits, target, **options)
    scale = max(abs(gradient).max(), 1e-3)
    if dtype is not np.float16 or np.max(loss) < 6e4:
        assert_close(got_loss, loss, dtype)
    assert_close(got_gradient, gradient, dtype, 128, scale)
    assert_same_bits(nl.cross_entropy(logits, target, **options), got_loss)
    assert_same_bits(nl.cross_entropy.backward(1, logits, target, **options), got_gradient)


@every_type
@pytest.mark.usefixtures("kernels")
def test_random_shapes_options_and_layouts(dtype):
    rng = np.random.default_rng(0)
    for _ in range(150):
        shape = random_shape(rng, rng.integers(1, 5))
        axis = int(rng.integers(-len(shape), len(shape)))
        logits, target, options = random_problem(rng, shape, axis, dtype)
        target = random_layout(rng, target) if target.ndim else target
        assert_matches_reference(random_layout(rng, logits), target, options)


@pytest.mark.parametrize(
    ("shape", "axis"), [((3, 70_001), 1), ((2100, 70), 0), ((9001, 10), 1), ((40, 3, 900), 1)]
)
def test_large_problems_on_any_number_of_threads(shape, axis):
    rng = np.random.default_rng(1)
    for _ in range(8):
        logits, target, options = random_problem(rng, shape, axis, np.float32)
        assert_matches_reference(logits, target, options)
        assert_same_on_any_threads(lambda: value_and_grad(logits, target, **options))  # noqa: B023


def test_a_gradient_that_bypasses_the_cache():
    logits, labels = normal((4500, 1001)), np.arange(4500) % 1001
    assert_matches_reference(logits, labels, {})


def test_finite_differences():
    rng = np.random.default_rng(2)
    for _ in range(30):
        logits, target, options = random_problem(rng, (4, 6, 3), 1, np.float64)
        dloss = rng.normal(size=(4, 3) if options["reduction"] == "none" else ())
        gradient = nl.cross_entropy.backward(dloss, logits, target, **options)
        loss = lambda x: nl.cross_entropy(x, target, **options)  # noqa: B023, E731
        references.assert_is_gradient(gradient, loss, logits, dloss)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("classes", [2, 10, 1000, 70_000])
@pytest.mark.usefixtures("kernels")
def test_a_confident_row_keeps_its_digits(classes, dtype):
    leads = np.array([0.5, 5, 20, 60, -20])
    logits = np.minimum(normal((5, classes), dtype), 3)
    logits[:, 0], logits[:, 1] = 3, 3 + leads
    logs = references.log_softmax(references.wider(logits), 1)[:, 1]
    losses, gradient = value_and_grad(logits, np.ones(5, int), reduction="none")
    for got, expected in ((losses, -logs), (gradient[:, 1], np.expm1(logs))):
        assert (abs(got - expected) <= (16 + np.maximum(leads, 0)) * ulp(expected, dtype)).all()


@pytest.mark.parametrize("smoothing", [0, 0.1])
@pytest.mark.parametrize("padding", [0, 500, 70_000])
def test_what_has_no_share_adds_exactly_nothing(smoothing, padding):
    def masked(rows):
        return np.pad(rows, ((0, 0), (0, padding)), constant_values=-INF)

    options = {"label_smoothing": smoothing, "weight": np.pad([0, 2, 1], (0, padding))}
    logits = masked([[-INF, 1, 2], [NAN, INF, -INF], [-INF, -INF, -INF]])
    loss, gradient = value_and_grad(logits, [1, -100, -100], **options)
    assert np.isfinite(loss)
    assert loss == nl.cross_entropy(logits[:1], [1], **options)
    assert np.isfinite(gradient).all()
    assert not gradient[1:].any()
    if not smoothing:
        assert nl.cross_entropy(logits[:1], [0], reduction="sum", **options) == 0
        assert nl.cross_entropy(logits[2:], np.zeros_like(logits[2:])) == 0
        assert nl.cross_entropy(logits[:1], [0]) == INF
        assert nl.cross_entropy(logits[:1], np.ones_like(logits[:1])) == INF


def test_a_mean_of_nothing():
    loss, gradient = value_and_grad(np.ones((2, 3)), [-100, -100])
    assert np.isnan(loss)
    assert not gradient.any()
    assert np.isnan(nl.cross_entropy(np.ones((0, 3)), []))
    assert nl.cross_entropy(np.ones((0, 3)), [], reduction="sum") == 0
    assert nl.cross_entropy(np.ones((0, 3)), [], reduction="none").shape == (0,)


def test_nan_stays_in_its_row():
    losses, gradient = value_and_grad([[NAN, 0], [0, 0], [INF, 0]], [1, 1, 1], reduction="none")
    np.testing.assert_allclose(losses, [NAN, np.log(2), NAN])
    np.testing.assert_array_equal(gradient, [[NAN, NAN], [0.5, -0.5], [NAN, NAN]])


@every_type
def test_everything_is_cast_to_the_compute_type(dtype):
    logits = normal((50, 7), dtype)
    probabilities, weight, dloss = (abs(normal(s, np.float64)) for s in ((50, 7), 7, 50))

    def gradient(cast):
        options = {"weight": cast(weight), "reduction": "none"}
        return nl.cross_entropy.backward(cast(dloss), logits, cast(probabilities), **options)

    compute = np.float64 if dtype is np.float64 else np.float32
    assert_same_bits(gradient(np.asarray), gradient(lambda array: array.astype(compute)))


@pytest.mark.parametrize("kind", [bool, np.int8, np.uint16, ">i8"])
def test_integer_one_hot_targets(kind):
    logits, labels = normal((6, 4)), np.arange(6) % 4
    one_hot = np.eye(4)[labels].astype(kind)
    np.testing.assert_allclose(
        nl.cross_entropy(logits, one_hot), nl.cross_entropy(logits, labels), 1e-6
    )


def test_one_row_and_lists():
    loss = nl.cross_entropy([0, 0], 1, reduction="none")
    assert type(loss) is np.float64
    assert loss == pytest.approx(np.log(2))


def test_the_loss_alone_allocates_nothing_of_the_logits_size():
    nl.set_num_threads(2)
    logits, labels = normal((1000, 5, 2000)), np.zeros((1000, 4), np.int32)
    one_hot = np.ones(logits.shape, np.int8)
    for call in (
        lambda: nl.cross_entropy(logits[:, :-1], labels, label_smoothing=0.1, weight=[1] * 2000),
        lambda swapped=byte_swapped(logits): nl.cross_entropy(swapped, one_hot, axis=1),  # noqa: B008
        lambda flat=logits.reshape(-1, 2): nl.cross_entropy(flat, one_hot.reshape(-1, 2)[:, 0]),  # noqa: B008
    ):
        assert all_bytes(call) < logits.nbytes / 20


@pytest.mark.parametrize(
    ("target", "options", "error", "message"),
    [
        ([[0, 1], [3, 0]], {}, ValueError, r"target\[1, 0\] is 3; expected a label from 0 to 2"),
        ([[0, -1], [0, 0]], {}, ValueError, r"target\[0, 1\] is -1"),
        ([[0, -100], [0, 0]], {"ignore_index": 1}, ValueError, "is -100"),
        (np.full((2, 2), 2**64 - 100, np.uint64), {}, ValueError, f"is {2**64 - 100}"),
        (np.zeros((2, 2)), {}, TypeError, "float64; expected integer labels"),
        ([0, 1], {}, ValueError, r"target has shape \(2,\); expected \(2, 2\) for labels"),
        (np.ones((2, 2, 3)), {"ignore_index": 0}, ValueError, "holds probabilities"),
        ([[0, 0]] * 2, {"axis": 3}, np.exceptions.AxisError, "axis 3"),
        ([[0, 0]] * 2, {"axis": None}, TypeError, "axis is None"),
        ([[0, 0]] * 2, {"weight": [1, 1]}, ValueError, r"weight has shape \(2,\)"),
        ([[0, 0]] * 2, {"label_smoothing": 1.5}, ValueError, "expected 0 to 1"),
        ([[0, 0]] * 2, {"label_smoothing": NAN}, ValueError, "label_smoothing is nan"),
        ([[0, 0]] * 2, {"reduction": "avg"}, ValueError, "reduction is 'avg'"),
        ([[0, 0]] * 2, {"ignore_index": 0.5}, TypeError, "ignore_index is 0.5"),
    ],
)
def test_bad_arguments(target, options, error, message):
    logits = np.ones((2, 2, 3), order="F")
    for call in (nl.cross_entropy, value_and_grad):
        with pytest.raises(error, match=f"^cross_entropy.*: .*{message}"):
            call(logits, target, **options)


def test_dloss_must_broadcast_to_the_loss():
    with pytest.raises(ValueError, match=r"dloss has shape \(2,\); .* the loss, \(\)"):
        nl.cross_entropy.backward([1, 1], np.ones((2, 3)), [0, 0])


def test_a_weight_of_zero_hides_no_nan():
    loss, gradient = value_and_grad([[NAN, 0]], [0], weight=[0, 1], reduction="sum")
    assert np.isnan(loss)
    assert np.isnan(gradient).all()
    assert np.isnan(nl.cross_entropy([[1, 2]], [0], weight=[0, 1], label_smoothing=0.1))


def test_integer_logits_are_not_copied():
    logits, labels = np.ones((4000, 1000), np.int8), np.zeros(4000, int)
    nl.set_num_threads(1)
    assert nl.cross_entropy(logits, labels) == pytest.approx(np.log(1000), rel=1e-15)
    assert all_bytes(lambda: nl.cross_entropy(logits, labels)) < logits.nbytes / 2


@pytest.mark.usefixtures("kernels")
def test_weights_probabilities_and_dloss_are_not_rounded_to_16_bits():
    logits, loss, slope = np.float16([[0, 1]]), np.log1p(np.exp(-1)), 1 / (1 + np.e)
    assert_close(nl.cross_entropy(logits, [1], weight=np.float32([1, 1e5])), loss, np.float16)
    assert_close(nl.cross_entropy(logits, np.float32([[0, 1e5]])), 1e5 * loss, np.float16)
    for dloss in (100_000, np.float32(1e5)):
        gradient = nl.cross_entropy.backward(dloss, logits, [1])
        assert_close(gradient, np.array([[1e5, -1e5]]) * slope, np.float16)
