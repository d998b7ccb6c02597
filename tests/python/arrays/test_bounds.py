"""No function reads or writes outside its arrays, at any length, and each result is right.

support/bounds has the cases. They run in another process, so that a crash can name its call.
"""

import multiprocessing
import os
from concurrent.futures import ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from unittest import mock

import gpu
import nonlin as nl
import pytest
from bounds import sweep
from nonlin import _core

pytestmark = pytest.mark.heavy
every_function = pytest.mark.parametrize("name", sweep.FUNCTIONS)


@pytest.fixture(scope="module")
def run_sweep(tmp_path_factory, pytestconfig):
    journal = tmp_path_factory.mktemp("bounds") / "journal"
    journal.touch()
    spawn, rounds = multiprocessing.get_context("spawn"), pytestconfig.getoption("rounds")
    pools = []

    def run(name, targets, share):
        journal.write_text("none")
        # Spinning would slow the cases that have more threads than the machine has cores.
        with mock.patch.dict(os.environ, OMP_WAIT_POLICY="passive", OPENBLAS_NUM_THREADS="1"):
            if not pools:
                pools.append(ProcessPoolExecutor(1, spawn, sweep.start, (journal,)))
            future = pools[0].submit(sweep.run, name, targets, rounds, share)
        if error := future.exception():
            pools.pop().shutdown()
            what = "a crash" if isinstance(error, BrokenProcessPool) else error.__cause__
            call = journal.read_text().partition("\0")[0]
            pytest.fail(f"{what}\nThe last call was {call}", pytrace=False)
        return future.result()

    yield run
    for pool in pools:
        pool.shutdown()


def has_portable512():
    try:
        _core.select_isa("portable512")
    except ValueError:
        return False
    return True


def test_the_width_of_avx512_is_swept_but_not_offered():
    assert "portable512" not in nl.info()["isas"]
    if not os.environ.get("NONLIN_TEST_PORTABLE512") and not has_portable512():
        pytest.skip("needs the build of ./dev test")
    assert has_portable512()


@every_function
def test_on_the_cpu(run_sweep, name):
    isas = list(nl.info()["isas"])
    if name in nl.ACTIVATIONS:
        # They share one loop, whose tiles are the same at every width. So they share the cases.
        unused = run_sweep(name, isas, share=7)
    else:
        unused = run_sweep(name, isas + ["portable512"] * has_portable512(), share=1)
    assert not unused, "support/bounds/functions.py never gives these arguments"


@every_function
@pytest.mark.gpu
def test_in_the_simulation_of_a_gpu(run_sweep, name):
    gpu.require("cuda")
    if not gpu.is_simulated():
        pytest.skip("a real GPU cannot read the guarded memory")
    run_sweep(name, ["cuda"], share=97 if name in nl.ACTIVATIONS else 13)
