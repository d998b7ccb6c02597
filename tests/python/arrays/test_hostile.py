"""Whatever comes in, and however little memory there is, no call crashes, hangs or leaks."""

import functools
from concurrent.futures import ThreadPoolExecutor

import nonlin as nl
import numpy as np
import pytest
from accuracy import FLOAT_TYPES
from arrays import assert_same_bits, native, normal
from systems import linux_only

#: Each is a call on two arrays of one shape, with at least one axis.
CALLS = {
    "gelu": lambda a, b, **options: nl.gelu(a, **options),
    "elu.backward": lambda a, b, **options: nl.elu.backward(b, x=a, **options),
    "softmax": lambda a, b, **options: nl.softmax(a, **options),
    "log_softmax.backward": lambda a, b, **options: nl.log_softmax.backward(b, y=a, **options),
    "lrn": lambda a, b, **options: nl.lrn(a, **{"axis": -1, "alpha": 1} | options),
    "lrn.backward": lambda a, b, **options: nl.lrn.backward(b, a, **{"axis": 0} | options),
    "bilinear": lambda a, b, **options: nl.bilinear(
        a, b, np.ones(a.shape[-1:] * 3, a.dtype), **options
    ),
}
OTHERS = {
    "cross_entropy": lambda a, b, **options: nl.cross_entropy.value_and_grad(a, b, **options)[1],
    "attention": lambda a, b, **options: nl.attention(a, b, b, **options),
    "attention.backward": lambda a, b, **options: nl.attention.backward(b, a, a, a, **options).k,
}


def random_view(rng, memory, shape):
    """Anywhere in a flat array, with gaps, and with its axes in any order and direction."""
    order, steps = rng.permutation(len(shape)), rng.choice([1, 1, 1, -1, 2, -2], len(shape))
    whole = [shape[axis] * abs(step) for axis, step in zip(order, steps, strict=True)]
    start = rng.integers(min(memory.size - np.prod(whole), 300))
    block = memory[start : start + np.prod(whole)].reshape(whole)
    return block[tuple(slice(None, None, step) for step in steps)].transpose(np.argsort(order))


@pytest.mark.parametrize("name", CALLS)
def test_out_anywhere_among_the_inputs_is_all_that_is_written(name):
    for seed in range(150):
        rng = np.random.default_rng(seed)
        shape = tuple(rng.choice([0, 1, 2, 3, 7, 17], rng.integers(1, 4), p=[0.05, *[0.19] * 5]))
        memory = normal(41_000, FLOAT_TYPES[seed % 4], seed) / 4
        a, b, out = (random_view(rng, memory, shape) for _ in range(3))
        expected = CALLS[name](native(a), native(b)).astype(float)
        original, replaced = memory.copy(), out.copy()
        assert CALLS[name](a, b, out=out) is out
        tolerance = 1e-4 if memory.itemsize > 2 else 0.02
        np.testing.assert_allclose(
            out.astype(float), expected, tolerance, tolerance, err_msg=f"seed {seed}"
        )
        out[...] = replaced
        assert_same_bits(memory, original)


JUNK = [
    None, -1, 0, 3, 2**31, 2**63, -(2**70), 10**400, 0.5, np.nan, np.inf, 1j, "", "mean", b"x", (),
    (0, 0), [[]], [1, [2]], {}, object(), np.ones(()), np.ones(3), np.ones((2, 3), np.int8),
    np.ones((0, 3)), np.ma.ones((2, 3)), np.array(["a"]), np.broadcast_to(np.float32(1), (2, 3)),
    nl.relu, nl.Tensor([1.0]), np.datetime64(0, "s"),
]  # fmt: skip
OPTIONS = {
    "gelu": ["alpha"],
    "elu.backward": ["alpha", "y"],
    "softmax": ["axis", "coerce", "safe"],
    "log_softmax.backward": ["axis", "coerce", "safe"],
    "lrn": ["size", "alpha", "beta", "k", "axis", "mode", "pad_before"],
    "lrn.backward": ["size", "alpha", "beta", "k", "axis", "mode", "pad_before"],
    "bilinear": ["bias", "activation"],
    "cross_entropy": ["axis", "weight", "ignore_index", "label_smoothing", "reduction"],
    "attention": ["scale", "causal", "where", "bias", "softcap", "dropout", "keep"],
    "attention.backward": ["scale", "causal", "where", "bias", "softcap", "keep", "need"],
}


@pytest.mark.parametrize("name", OPTIONS)
def test_a_wrong_argument_is_named_and_nothing_is_written(name):
    call, refused = (CALLS | OTHERS)[name], 0
    replaceable = OPTIONS[name] + ["b"] + ["a"] * (name != "bilinear") + ["out"] * (name in CALLS)
    for argument in replaceable:
        for junk in JUNK:
            out = np.full((2, 3), 7, np.float32)
            given = {"a": normal((2, 3)), "b": normal((2, 3))} | (
                {"out": out} if name in CALLS else {}
            )
            try:
                call(**given | {argument: junk})
            except (TypeError, ValueError) as error:
                message = str(error)
            else:
                continue
            refused += 1
            assert message.startswith(name), (argument, junk)
            assert (out == 7).all()
    assert refused > len(replaceable) * len(JUNK) / 3


def test_a_shape_whose_size_overflows_is_refused():
    tall = np.broadcast_to(np.float32(1), (2**30, 1))
    with pytest.raises(ValueError, match="too big"):
        nl.bilinear(tall, tall, np.broadcast_to(np.float32(1), (2**40, 1, 1)))
    with pytest.raises(ValueError, match=r"fewer than 2\^63 elements"):
        nl.Tensor(np.broadcast_to(1.0, (2**40, 1))) + np.broadcast_to(1.0, 2**40)
    with pytest.raises(MemoryError):
        nl.relu(np.broadcast_to(1.0, 2**55))


def test_lists_nested_too_deep_are_refused():
    deep = functools.reduce(lambda inner, _: [inner], range(100_000), 1.0)
    endless = []
    endless.append(endless)
    for nested in (deep, endless):
        for call in (nl.relu, nl.softmax, nl.Tensor, nl.capture(lambda x: x)):
            with pytest.raises(ValueError, match=r"dimension|nested"):
                call(nested)


@pytest.mark.slow
def test_a_softmax_row_of_more_than_2_to_the_31():
    x = np.zeros(2**31 + 5, np.float16)
    x[[0, -1]] = 22, 23
    total = np.exp(22) + np.exp(23) + 2**31 + 3
    assert nl.cross_entropy(x, x.size - 1) == pytest.approx(np.log(total) - 23, rel=1e-3)
    y = nl.softmax(x, out=x)
    np.testing.assert_allclose(y[[0, -1]], np.exp([22, 23]) / total, rtol=1e-3)
    assert np.count_nonzero(y.view(np.uint16)) == 2


def test_eight_threads_in_every_layer():
    nl.set_num_threads(2)
    a, b = normal((3000, 24)), normal((3000, 24), seed=1)
    calls = list((CALLS | OTHERS).values())
    expected = [call(a, b) for call in calls]
    with ThreadPoolExecutor(8) as pool:
        for got, wanted in zip(
            pool.map(lambda call: call(a, b), calls * 8), expected * 8, strict=True
        ):
            assert_same_bits(got, wanted)


WORK = """
import numpy as np
x, w = np.ones((4000, 64), "f"), np.ones((8, 64, 64), "f")
step = nl.capture(lambda x: nl.softmax(x @ w[0]).sum())
def work():
    return nl.relu(x).sum() + nl.lrn(x, alpha=0).sum() + nl.bilinear(x, x, w)[0, 0] + step(x).item()
"""
TOTAL = str(2 * 4000 * 64 + 64 * 64 + 4000.0)


@pytest.mark.heavy
@pytest.mark.parametrize("imports", ["torch, nonlin as nl", "nonlin as nl, torch"])
def test_a_fork_after_threaded_work_beside_pytorch(python, imports):
    code = f"""
import os, signal, {imports}
{WORK}
torch.set_num_threads(2)
theirs = lambda: torch.ones(1 << 20).relu().sum().item()
print(work(), theirs(), nl.get_num_threads(), torch.get_num_threads(), flush=True)
if os.fork() == 0:
    signal.alarm(60)
    print(work(), flush=True)
    os._exit(0)
print(os.wait()[1], work())
"""
    assert python(code, NONLIN_NUM_THREADS="3").split() == [
        TOTAL,
        "1048576.0",
        "3",
        "2",
        TOTAL,
        "0",
        TOTAL,
    ]


@linux_only
def test_a_failed_allocation_leaves_the_library_usable(python):
    code = f"""
import resource, nonlin as nl
{WORK}
work()
used = int(open("/proc/self/statm").read().split()[0]) * resource.getpagesize()
resource.setrlimit(resource.RLIMIT_AS, (used + (300 << 20),) * 2)
huge = np.broadcast_to(np.float32(1), (1 << 22, 64))
wide = np.broadcast_to(np.float16(1), (1, 1 << 14, 1 << 14))
for call in (
    nl.gelu, nl.softmax, nl.lrn, step, lambda x: nl.cross_entropy.backward(1, x, x),
    lambda x: nl.Tensor(x).T @ x, lambda x: nl.bilinear.backward(1, x, x, w),
    lambda x: nl.cross_entropy(wide[0].reshape(1, -1), [0], weight=wide[0].reshape(-1)),
):
    try:
        call(huge)
    except MemoryError as error:
        assert "Unable to allocate" in str(error) or "bytes" in str(error), error
        print(work())
"""
    assert python(code, NONLIN_NUM_THREADS="2").split() == [TOTAL] * 8


@pytest.mark.heavy
@linux_only
def test_no_growth_over_100_000_calls(python):
    code = """
import ctypes, gc, mmap, numpy as np, nonlin as nl
step = nl.capture(lambda x, labels: nl.cross_entropy(x * 2, labels))
def taped(x):
    leaf = nl.Tensor(x, requires_grad=True)
    nl.grad(nl.gelu(leaf).sum(), [leaf])
labels = lambda x: np.full(len(x), len(x) % 8)  # Half of these are refused.
calls = [
    nl.relu, nl.gelu, nl.softmax, nl.lrn, taped, lambda x: nl.elu(x, len(x) / 7),
    lambda x: nl.tanh.backward(1.0, y=x), lambda x: nl.bilinear(x, x, np.ones((2, 4, 4), "f")),
    lambda x: nl.cross_entropy(x, labels(x)), lambda x: step(x[:2], labels(x)[:2]),
    lambda x: nl.softmax(x, 2), lambda x: nl.relu(x, out=x[1:]),
    lambda x: nl.from_dlpack(x).__dlpack__(),
]
rng, data = np.random.default_rng(0), np.ones((1 << 13, 4), "f")
# A few sizes, since NumPy keeps some small arrays of each size that it has seen.
sizes = np.geomspace(2, len(data), 20).astype(int)
def resident_after(count):
    for turn in range(count):
        try:
            calls[turn % len(calls)](data[: rng.choice(sizes)])
        except ValueError:
            pass
    nl.empty_cache()
    gc.collect()
    ctypes.CDLL(None).malloc_trim(0)  # What malloc keeps for reuse is not growth.
    return int(open("/proc/self/statm").read().split()[1]) * mmap.PAGESIZE
before = resident_after(10_000)
print(resident_after(100_000) - before)
"""
    # Less than a leak of 32 bytes in each call of one kind.
    assert int(python(code, NONLIN_NUM_THREADS="1")) < 240_000
