"""Python threads, worker threads and fork."""

import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import nonlin as nl
import numpy as np
import pytest
from arrays import assert_same_bits, normal
from systems import linux_only


def test_several_python_threads_at_once():
    nl.set_num_threads(2)
    jobs = [(normal(size, seed=size), size / 1000) for size in (5, 900, 20_000, 150_000)] * 2
    expected = [nl.elu(*job) for job in jobs]
    with ThreadPoolExecutor(8) as pool:
        for got, wanted in zip(
            pool.map(lambda job: nl.elu(*job), jobs * 20), expected * 20, strict=True
        ):
            assert_same_bits(got, wanted)


def test_a_large_call_releases_the_gil():
    x, started, ran = normal(1 << 20), threading.Event(), []
    other = threading.Thread(target=lambda: (started.wait(), ran.append(True)))
    interval = sys.getswitchinterval()
    sys.setswitchinterval(1000)  # Only a call that gives the GIL up lets the other thread run.
    try:
        other.start()
        started.set()
        for _ in range(2000):
            nl.gelu(x, out=x)
            if ran:
                break
        assert ran
    finally:
        sys.setswitchinterval(interval)
        other.join()


@linux_only
def test_large_calls_use_the_threads_and_survive_a_fork(python):
    code = """
import os, signal, numpy as np, nonlin as nl
count = lambda: len(os.listdir("/proc/self/task"))
x = np.ones(1 << 20)
before = count()
nl.relu(x[:100])
print(count() - before, nl.relu(x).sum() == x.size, count() - before)
if os.fork() == 0:
    signal.alarm(30)
    os._exit(int(nl.relu(x).sum() != x.size))
print(os.wait()[1], nl.relu(x).sum() == x.size)
"""
    assert python(code, NONLIN_NUM_THREADS="3") == "0 True 2\n0 True"


def test_no_floating_point_error_reaches_numpy():
    with np.errstate(all="raise"):
        y = nl.log(np.array([0.0, -1.0, 1.0]))
        assert (y[2:] + 1 == 1).all()


@pytest.mark.heavy
@pytest.mark.parametrize(
    "call",
    [
        "nl.softmax(x)",
        "nl.gelu(x)",
        "nl.elu(x[0, :5].tolist(), next(numbers))",
        "nl.elu(x[0, :5], next(numbers))",
        "nl.Tensor(x).T @ x",
        "step(x)",
    ],
)
def test_the_interpreter_exits_while_daemon_threads_are_in_calls(python, call):
    code = f"""
import itertools, threading, time, numpy as np, nonlin as nl
x, numbers, step = np.ones((300, 1000)), itertools.count(), nl.capture(nl.tanh)
def loop():
    while True:
        {call}
{call}
for _ in range(3):
    threading.Thread(target=loop, daemon=True).start()
time.sleep(0.1)
print("done")
"""
    assert python(code) == "done"


#: Each would take many minutes, on a few megabytes.
ENDLESS = [
    "nl.lrn(np.ones(1 << 22), 1 << 23, axis=0)",
    "nl.lrn.backward(1, np.ones((1 << 20, 32), np.float16), 1 << 21, axis=0)",
    "nl.bilinear(x, x, w)",
    "nl.bilinear.backward(1, x, x, w, need=['x2'])",
    "nl.attention(*[np.broadcast_to(x[0, 0], (1 << 20, 8))] * 3)",
    "nl.attention.backward(1, x[:1], *[np.broadcast_to(x[0], (1 << 32, 512))] * 2, need='q')",
    "nl.cross_entropy(np.broadcast_to(x[0, 0], (1 << 26, 1 << 14)), np.zeros(1 << 26, 'u1'))",
    "nl.capture(lambda a: kept.assign(nl.lrn(a, 1 << 23, axis=0).sum()))(np.ones(1 << 22))",
]


@pytest.mark.heavy
@pytest.mark.parametrize("threads", ["1", "2"])
@pytest.mark.parametrize("call", ENDLESS)
def test_ctrl_c_ends_a_call_that_is_long_for_its_data(python, call, threads):
    code = f"""
import signal, numpy as np, nonlin as nl
x, w = np.broadcast_to(np.float32(1), (8192, 512)), np.broadcast_to(np.float32(1), (8192, 512, 512))
kept = nl.Tensor(7.0)
signal.signal(signal.SIGVTALRM, signal.default_int_handler)
signal.setitimer(signal.ITIMER_VIRTUAL, 0.5)
try:
    {call}
except KeyboardInterrupt:
    print(kept.item(), nl.softmax(np.ones(1 << 20)).sum())
"""
    assert python(code, NONLIN_NUM_THREADS=threads) == "7.0 1.0"


def test_a_signal_handler_that_returns_lets_the_call_finish(python):
    code = """
import signal, numpy as np, nonlin as nl
seen, x = [], np.ones(1 << 17)
signal.signal(signal.SIGALRM, lambda *_: seen.append(nl.softmax(np.ones(1 << 16)).sum()))
signal.setitimer(signal.ITIMER_REAL, 0.02, 0.02)
y = nl.lrn(x, 1 << 18, alpha=2, beta=1, axis=0)
signal.setitimer(signal.ITIMER_REAL, 0)
print(set(y.tolist()), set(map(float, seen)))
"""
    assert python(code) == "{0.5} {1.0}"
