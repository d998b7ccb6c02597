import gc
import os
import shlex
import subprocess
import sys
import zlib
from collections import defaultdict

import gpu
import nonlin as nl
import pytest
from emulated import EmulatedCpu
from nonlin import _core
from systems import keep_freed_memory

# For shard_map. JAX reads it when it is first imported.
os.environ["JAX_NUM_CPU_DEVICES"] = "2"
# XLA's own kernels run once, on a few numbers, so compiling them well would be most of their time.
os.environ["JAX_DISABLE_MOST_OPTIMIZATIONS"] = "1"
# For xdist's workers, which fill the cores already: a thread that spins delays one that works.
os.environ.setdefault("OMP_WAIT_POLICY", "passive")
os.environ.setdefault("OPENBLAS_THREAD_TIMEOUT", "4")
keep_freed_memory()
gpu.load_simulation()
gpu.guard()


def pytest_addoption(parser):
    parser.addoption("--sample", type=int, metavar="N", help="N cases of each test function")
    parser.addoption("--rounds", type=int, default=1, help="of the sweep in test_bounds.py")


@pytest.hookimpl(wrapper=True)
def pytest_collection():
    """The libraries and the cases are millions of objects, which the collector can leave alone."""
    gc.disable()
    try:
        return (yield)
    finally:
        gc.freeze()
        gc.set_threshold(50_000)
        gc.enable()


@pytest.hookimpl(trylast=True)
def pytest_generate_tests(metafunc):
    # As the last parameter it changes first, so its cases are neighbours: see folding.shared.
    if "kernels" in metafunc.fixturenames:
        metafunc.parametrize("kernels", [*_core.usable_isas(), gpu.CUDA], indirect=True)


@pytest.hookimpl(trylast=True)
def pytest_collection_modifyitems(config, items):
    if (count := config.getoption("sample")) is None:
        return
    cases = defaultdict(list)
    # A hash picks the same cases in every run, and other parameters for each function.
    for item in sorted(items, key=lambda item: zlib.crc32(item.nodeid.encode())):
        cases[item.nodeid.partition("[")[0]].append(item)
    kept = {item for group in cases.values() for item in group[:count]}
    config.hook.pytest_deselected(items=[item for item in items if item not in kept])
    items[:] = [item for item in items if item in kept]


@pytest.hookimpl(tryfirst=True)
def pytest_runtest_setup(item):
    gpu.test_is_marked = item.get_closest_marker("gpu") is not None


def pytest_runtest_logreport(report):
    # ./dev gpu may reach its time limit before pytest's own report, which comes at the end.
    if report.failed and os.environ.get("NONLIN_TEST_GPU"):
        print(f"\nFAILED {report.nodeid}\n{report.longreprtext}")


@pytest.fixture(autouse=True)
def _restore_settings():
    isa, threads = _core.selected_isa(), nl.get_num_threads()
    yield
    _core.select_isa(isa)
    nl.set_num_threads(threads)


@pytest.fixture
def kernels(request):
    """Runs calls on NumPy arrays on each instruction set, and on the GPU."""
    if request.param == "cuda":
        with gpu.numpy_calls_on("cuda"):
            yield request.param
    else:
        _core.select_isa(request.param)
        yield request.param


@pytest.fixture(params=["cpu", gpu.CUDA])
def device(request):
    gpu.require(request.param)
    return request.param


@pytest.fixture(scope="session")
def neon():
    command = os.environ.get("NONLIN_TEST_NEON")
    if not command:
        pytest.skip("needs aarch64-linux-gnu-g++ and qemu-aarch64, and to be run by ./dev test")
    with EmulatedCpu(shlex.split(command)) as cpu:
        yield cpu


@pytest.fixture
def python():
    """Runs code in a fresh interpreter, with only the given settings of ours in its environment."""

    def run(code, *, check=True, **settings):
        inherited = {k: v for k, v in os.environ.items() if not k.startswith(("NONLIN_", "OMP_"))}
        if not gpu.test_is_marked:
            inherited["CUDA_VISIBLE_DEVICES"] = ""
        done = subprocess.run(
            [sys.executable, "-c", code],
            env=inherited | settings,
            capture_output=True,
            text=True,
            timeout=120,
        )
        assert (done.returncode == 0) == check, done.stderr
        return (done.stdout if check else done.stderr).strip()

    return run
