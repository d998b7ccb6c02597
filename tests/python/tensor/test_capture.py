"""Captured functions: the bits of the plain call, the plan, signatures and misuse."""

import functools
import gc
import weakref
from collections import namedtuple
from concurrent.futures import ThreadPoolExecutor

import gpu
import nonlin as nl
import numpy as np
import pytest
from accuracy import FLOAT_TYPES
from arrays import LAYOUTS, assert_same_bits, every_type, normal, peak_bytes
from nonlin._runtime.cuda import cuda
from random_graphs import random_function, random_inputs


def assert_same(got, expected):
    for tensor, wanted in zip(got, expected, strict=True):
        assert_same_bits(tensor.numpy(), wanted.numpy())


def counted(function):
    """A captured function, and a list that grows whenever the Python runs."""
    runs = []
    return nl.capture(lambda *args, **kwargs: runs.append(1) or function(*args, **kwargs)), runs


@pytest.mark.parametrize("seed", range(40))
def test_random_training_steps_have_the_plain_bits(device, seed):
    dtype, function = FLOAT_TYPES[seed % 4], random_function(seed, device)

    def step(parameters, a, b):
        loss = function(a, b, *parameters)
        gradients = nl.grad(loss, [a, *parameters])
        for parameter, gradient in zip(parameters, gradients[1:], strict=True):
            parameter.assign(parameter - 0.1 * gradient)
        return loss, *gradients[:2], parameters[0]

    def leaves(arrays):
        return [nl.Tensor(array, device=device, requires_grad=True) for array in arrays]

    plain, replayed = (leaves(random_inputs(seed, dtype)[2:]) for _ in range(2))
    if seed % 3:
        captured, runs = counted(functools.partial(step, replayed))
    else:
        captured, runs = counted(step)
        captured = functools.partial(captured, replayed)
    names = ["contiguous", "fortran", "contiguous"] + ["reversed", "spread"] * (device == "cpu")
    for turn, name in enumerate(names):
        batch = leaves(map(LAYOUTS[name], random_inputs(turn, dtype)[:2]))
        assert_same(captured(*batch), step(plain, *batch))
        assert_same(replayed, plain)
    assert len(runs) == 1


@every_type
@pytest.mark.parametrize("size", [0, 5, 70_001])
def test_a_chain_is_one_kernel(device, dtype, size):
    def chain(x, dy):
        y = nl.relu6(nl.softsign(nl.leaky_relu(x * x - dy)) * 9)
        return [nl.relu6.backward(dy, y=y)]

    x, dy = (nl.Tensor(normal(size, dtype, seed), device=device) for seed in range(2))
    captured = nl.capture(chain)
    assert_same(captured(x, dy), chain(x, dy))
    assert captured.stats()[:3] == (7, 1, 0)


def test_a_chain_past_the_cache_and_past_the_most_links():
    def chain(x):
        return [functools.reduce(lambda y, _: nl.abs(y) - x, range(10), x)]

    x, captured = nl.Tensor(normal(5_000_003)[1:]), nl.capture(chain)
    assert_same(captured(x), chain(x))
    stats = captured.stats()
    assert (stats.ops, stats.kernels) == (20, 3)
    assert stats.peak_bytes < x.size * 4 + 64  # The second chain writes over the first's result.


def test_unused_ops_are_dropped():
    @nl.capture
    def function(x):
        nl.lrn(nl.softmax(x))
        return nl.cross_entropy.value_and_grad(x, [0, 1])[0]

    assert function(np.zeros((2, 4))).item() == pytest.approx(np.log(4))
    assert function.stats()[:3] == (3, 1, 0)


@pytest.mark.parametrize("depth", [1, 4])
def test_the_plan_needs_less_memory_than_the_plain_call(depth):
    weights = [nl.Tensor(normal((64, 64), seed=i) / 16, requires_grad=True) for i in range(depth)]

    def step(x, labels):
        for weight in weights:
            x = nl.gelu(nl.lrn(x @ weight) * 2 + 1)
        for weight, gradient in zip(
            weights, nl.grad(nl.cross_entropy(x, labels), weights), strict=True
        ):
            weight.assign(weight - 0.1 * gradient)

    batch, captured = (nl.Tensor(normal((512, 64))), np.zeros(512, int)), nl.capture(step)
    captured(*batch)
    stats = captured.stats()
    assert stats.peak_bytes <= min(0.65 * stats.unplanned_bytes, peak_bytes(lambda: step(*batch)))
    assert peak_bytes(lambda: captured(*batch)) == pytest.approx(stats.peak_bytes, abs=20_000)


def test_fusing_a_sum_of_products_keeps_few_of_them_alive():
    captured = nl.capture(lambda x: functools.reduce(lambda y, _: y + x @ x, range(8), x))
    x = normal((64, 64))
    captured(x)
    assert captured.stats().peak_bytes <= 3 * x.nbytes


def test_a_step_is_not_fused_past_a_write_to_its_input(device):
    def function(w):
        before = nl.exp(w)
        w.assign(w.T * 2)
        kept = before + 1
        w.assign(kept.T)
        kept.assign(w * w)
        return [kept - w]

    ours, theirs = (nl.Tensor(normal((3, 3)), device=device) for _ in range(2))
    assert_same([*nl.capture(function)(ours), ours], [*function(theirs), theirs])


def test_results_are_not_overwritten(device):
    w = nl.Tensor([1.0, 2.0], device=device)

    @nl.capture
    def step(x):
        w.assign(w + x)
        return w, x, w.T, w * 1

    x = nl.Tensor([1.0, 1.0], device=device)
    first = step(x)
    step(x.assign(5))
    assert [result.numpy().tolist() for result in first] == [[2, 3], [1, 1], [2, 3], [2, 3]]


def test_arguments_that_share_memory(device):
    def run(wrap):
        w = nl.Tensor(normal((3, 3)), device=device, requires_grad=True)
        other = nl.Tensor(normal((3, 3), seed=1), device=device, requires_grad=True)

        @wrap
        def step(a, b):
            (gradient,) = nl.grad((a * nl.sin(b) * w).sum(), [w])
            w.assign(nl.tanh(a) + gradient)
            b.detach().assign(a * 2)
            return a + b

        pairs = [
            (other, other.T),
            (w, other),
            (w.T.detach(), other),
            (other, other),
            (other, w),
            (w, other),
        ]
        return [step(*pair) for pair in pairs] + [w, other]

    assert_same(run(nl.capture), run(lambda function: function))


@pytest.mark.gpu
def test_views_as_arguments_on_a_gpu():
    gpu.require("cuda")

    def function(x):
        flat = x.reshape(-1)
        sums = [x.sum(), x.sum(1), nl.softmax(x)]
        if x.shape[0] == 8:
            x.assign(0)
        return [*sums, flat + 1]

    whole, captured = normal((8, 600)), nl.capture(function)
    for view in (whole[:, ::2], whole[:, :300], whole[::-1], np.broadcast_to(whole[0], (9, 600))):
        ours, theirs = (nl.Tensor._of(gpu._uploaded(view)) for _ in range(2))
        assert_same([*captured(ours), ours], [*function(theirs), theirs])


def test_numpy_operands_are_taken_as_they_were():
    def function(x):
        mask, sums = np.zeros(3), []
        for row in np.eye(3):
            mask[:] = row
            sums += [(x * mask).sum(), (x * nl.Tensor(mask)).sum()]
        return sums

    assert [total.item() for total in nl.capture(function)(np.arange(3))] == [0, 0, 1, 1, 2, 2]


def test_gradients_have_their_own_memory_in_any_layout():
    a, b = (nl.Tensor(np.ones(shape), requires_grad=True) for shape in (6, (2, 3)))
    captured = nl.capture(lambda x: nl.grad(nl.sin(x + (a.reshape(2, 3) + b)).sum(), [a, b]))
    for order in "FC":
        assert not np.shares_memory(*captured(np.ones((2, 3), order=order)))


def test_a_tape_from_outside_can_be_overwritten_once():
    w = nl.Tensor([1.0, 2.0], requires_grad=True)
    loss = (w * w).sum()
    step = nl.capture(lambda: w.assign(w - nl.grad(loss, [w])[0] / 4))
    assert step().numpy().tolist() == [0.5, 1]
    with pytest.raises(RuntimeError, match="overwritten"):
        step()


def test_a_number_that_changes(device):
    captured, runs = counted(lambda x, rate: x * rate * np.int8(-2))
    x = nl.Tensor([1.0], device=device)
    assert [captured(x, np.array(rate)).item() for rate in (0.5, 3.0)] == [-1, -6]
    assert len(runs) == 1
    assert nl.Tensor([1], device=device).assign(-7).item() == -7


def test_a_fork_while_another_thread_replays(python):
    code = """
import os, signal, threading, numpy as np, nonlin as nl
inside, done = threading.Event(), threading.Event()
@nl.capture
def function(x, waits):
    if waits:
        inside.set()
        done.wait()
    return x * 2
threading.Thread(target=function, args=(np.ones(1), True)).start()
inside.wait()
if os.fork() == 0:
    signal.alarm(30)
    os._exit(int(function(np.ones(1), False).item()))
print(os.waitstatus_to_exitcode(os.wait()[1]))
done.set()
"""
    assert python(code) == "2"


def test_signatures():
    captured, runs = counted(lambda x, *_, **__: x * 2)
    x = np.ones(2)
    distinct = [
        (x,), (np.ones(3),), (np.float32([1, 1]),), (nl.Tensor(x, requires_grad=True),), (x, 1),
        (x, 1.0), (x, True), (x, 0.0), (x, -0.0), (x, float("nan")), (x, [x]), (x, (x,)),
        (x, {"a": x}), (x, {"b": x}), (x, np.array(0.1)),
    ]  # fmt: skip
    for args in [*distinct, *distinct, (nl.Tensor(x + 1),), (x[::-1],), (x, np.array(0.2))]:
        assert_same_bits(captured(*args).numpy(), np.asarray(args[0]) * 2)
    assert len(runs) == len(distinct)


def test_the_32_latest_signatures_are_kept():
    captured, runs = counted(lambda n: nl.Tensor(1.0) * n)
    for n in [*range(32), 0, 32, 0, *range(2, 33)]:
        assert captured(n).item() == n
    assert len(runs) == 33
    captured(1)
    assert len(runs) == 34


def test_methods_nesting_and_results_of_any_form():
    pair = namedtuple("pair", "tensor text")

    class Model:
        def __init__(self, factor):
            self.factor = nl.Tensor(factor)

        @nl.capture
        def inner(self, x):
            return x * self.factor

        @nl.capture
        def outer(self, *, x):
            """Doc."""
            return {"a": [pair(self.inner(x) + 1, "text")], "b": None}

    for factor in (2.0, 3.0):
        result = Model(factor).outer(x=np.array(5.0))
        assert (result["a"][0].tensor.item(), result["a"][0].text, result["b"]) == (
            5 * factor + 1,
            "text",
            None,
        )
    assert (Model.outer.__doc__, Model.outer.stats().kernels) == ("Doc.", 1)


def test_a_captured_function_is_freed():
    array = np.ones(3)
    alive, captured = (
        weakref.ref(array),
        nl.capture(functools.partial(lambda w, x: w * x, nl.Tensor(array))),
    )
    captured(np.ones(3))
    del array, captured
    gc.collect()
    assert alive() is None


def overwrite_saved(w, x):
    loss = nl.gelu(w).sum()
    w.assign(0)
    return nl.grad(loss, [w])


@pytest.mark.parametrize(
    ("misuse", "error", "message"),
    [
        (lambda w, x: x.sum().item(), RuntimeError, "cannot be read on the host"),
        (lambda w, x: 1 if x.sum() else 0, RuntimeError, "cannot be read on the host"),
        (lambda w, x: w.numpy(), RuntimeError, "cannot be read on the host"),
        (lambda w, x: np.exp(x), RuntimeError, "cannot be read on the host"),
        (lambda w, x: x.__dlpack__(), RuntimeError, "cannot be read on the host"),
        (overwrite_saved, RuntimeError, "has since overwritten"),
        (lambda w, x: nl.grad((w * x).sum(), [x]), ValueError, "needs no gradient"),
        (lambda w, x: nl.exp(x, out=np.ones(2)), RuntimeError, "would not make anew"),
        (lambda w, x: nl.Tensor([0.0, 0], device=x.device).assign(x), RuntimeError, "make anew"),
        (lambda w, x: x.reshape(3), ValueError, "reshape"),
    ],
)
def test_misuse_leaves_the_parameters_alone(device, misuse, error, message):
    w = nl.Tensor([1.0, 2.0], device=device, requires_grad=True)

    @nl.capture
    def step(x):
        w.assign(w + x)
        assert "shape=(2,)" in repr(x)
        return misuse(w, x)

    for _ in range(2):
        with pytest.raises(error, match=message):
            step(nl.Tensor([1.0, 1.0], device=device))
    assert (w * 1).numpy().tolist() == [1, 2]


def test_misuse_around_a_call():
    strays = []
    captured = nl.capture(lambda x, *_: strays.append(x + 1) or x.assign(1))
    with pytest.raises(RuntimeError, match="no call yet"):
        captured.stats()
    captured(np.zeros(2))
    for use in (nl.Tensor.numpy, nl.exp, captured, lambda x: nl.capture(lambda: x + 1)()):
        with pytest.raises(RuntimeError, match="has no value outside it"):
            use(strays[0])
    with pytest.raises(ValueError, match="read-only"):
        captured(np.broadcast_to(np.zeros(2), 2))
    with pytest.raises(TypeError, match="an argument is a set"):
        captured(np.zeros(2), {1})


@pytest.mark.gpu
def test_a_graph_runs_on_one_device():
    gpu.require("cuda")
    w, there = nl.Tensor([1.0]), nl.Tensor([1.0], device="cuda")
    for rest in (lambda: there * 2, lambda: w.to("cuda"), lambda: w + there, lambda: there):
        with pytest.raises(nl.BackendError, match="cuda:0"):
            nl.capture(lambda rest=rest: (w.assign(5), rest()))()
    assert w.item() == 1


@pytest.mark.gpu
def test_a_replay_on_a_gpu_does_not_wait():
    gpu.require_simulation()
    x = nl.Tensor(normal((3, 3)), device="cuda")
    captured = nl.capture(lambda x: nl.softmax(x @ x * 2))
    captured(x)
    cuda.take_log()
    captured(x)
    assert set(cuda.take_log()) == {("launch", 0, 1)}


@pytest.mark.parametrize("uses_loss", [True, False])
def test_a_bad_label_stops_a_replay_where_it_would_stop_the_plain_call(uses_loss):
    before, after = nl.Tensor(0.0), nl.Tensor(0.0)

    @nl.capture
    def step(x, labels):
        before.assign(before + 1)
        loss = nl.cross_entropy(nl.exp(x), labels.T.reshape(-1))
        after.assign(after + 1)
        return loss if uses_loss else None

    step(np.ones((4, 3)), np.array([[0, 1], [2, 0]]))
    with pytest.raises(ValueError, match=r"cross_entropy: target\[2\] is 3; expected a label"):
        step(np.ones((4, 3)), np.array([[0, 3], [2, 0]]))
    assert (before.item(), after.item()) == (2, 1)


def test_threads_take_turns(device):
    total = nl.Tensor(np.zeros(20_000), device=device)
    captured, runs = counted(
        lambda x: (total.assign(total + 1).sum(), nl.softmax(x * x).sum() * x.mean())
    )
    with ThreadPoolExecutor(4) as pool:
        results = list(
            pool.map(lambda n: captured(nl.Tensor(np.full(20_000, n), device=device)), range(40))
        )
    assert sorted(count.item() / 20_000 for count, _ in results) == list(range(1, 41))
    assert [value.item() for _, value in results] == pytest.approx(range(40))
    assert len(runs) == 1


def gradient_after_a_write(function, w, a):
    y = function(w)
    a.assign(5)
    return nl.grad(y.sum(), [w])[0]


@pytest.mark.parametrize(
    "bind",
    [
        lambda step, w: nl.capture(functools.partial(step, w)),
        lambda step, w: functools.partial(nl.capture(step), w),
    ],
    ids=["closed over", "passed"],
)
@pytest.mark.parametrize("alias", [lambda w: w, nl.Tensor.detach, lambda w: w.detach().T])
def test_an_argument_that_aliases_a_saved_tensor(device, bind, alias):
    w = nl.Tensor([2.0], device=device, requires_grad=True)
    other = nl.Tensor([2.0], device=device, requires_grad=alias(w).requires_grad)
    step = bind(functools.partial(gradient_after_a_write, lambda w: w * w), w)
    assert step(other).item() == 4
    with pytest.raises(RuntimeError, match=r"multiply saved its ., which assign has since"):
        step(alias(w))
    assert (w.item(), step(other).item()) == (2, 4)

    step = bind(functools.partial(gradient_after_a_write, nl.tanh), w)
    assert step(alias(w)).item() == pytest.approx(np.cosh(2) ** -2)
    assert w.item() == 5


def test_an_argument_that_aliases_a_tape_from_outside():
    w = nl.Tensor([2.0], requires_grad=True)
    y = nl.square(w)
    with pytest.raises(RuntimeError, match="square saved its x, which assign"):
        nl.capture(lambda a: (a.assign(5), nl.grad(y, [w])))(w.detach())


def test_an_argument_that_is_saved_and_aliases_what_is_assigned():
    w, state = nl.Tensor([2.0], requires_grad=True), nl.Tensor([3.0])
    with pytest.raises(RuntimeError, match="multiply saved its b, which assign"):
        nl.capture(lambda a: gradient_after_a_write(lambda w: w * a, w, state))(state)


def test_a_saved_copy_that_is_a_view_in_another_layout():
    step = nl.capture(lambda w: gradient_after_a_write(lambda w: nl.square(w.reshape(-1)), w, w))
    assert (step(nl.Tensor(np.ones((2, 2), order="F"), requires_grad=True)).numpy() == 2).all()
    with pytest.raises(RuntimeError, match="square saved its x, which assign"):
        step(nl.Tensor(np.ones((2, 2)), requires_grad=True))
