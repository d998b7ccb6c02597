"""Python threads, worker threads and fork."""

import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import nonlin as nl
import numpy as np
from arrays import assert_same_bits, normal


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
