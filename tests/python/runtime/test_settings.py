"""Settings, and what importing does."""

import os
import runpy

import nonlin as nl
import pytest
from nonlin._runtime.cpus import usable_cpus
from systems import linux_only

THREADS = "import nonlin as nl; print(nl.get_num_threads())"


def test_info_and_its_printout(capsys):
    info = nl.info()
    assert list(info) == ["version", "isa", "isas", "threads", "backends"]
    assert info["isas"][-1] == "portable"
    assert list(info["backends"]) == ["cpu", "cuda", "cudnn"]
    runpy.run_module("nonlin", run_name="__main__")
    printed = capsys.readouterr().out
    assert f"version: {info['version']}\n" in printed
    assert f"cuda: {info['backends']['cuda']}\n" in printed


@pytest.mark.heavy
def test_the_instruction_set(python):
    show = "import nonlin as nl; print(nl.info()['isa'])"
    isas = nl.info()["isas"]
    assert python(show) == isas[0]
    assert python(show, NONLIN_ISA="portable") == "portable"
    for lacking in ("avx2" if "neon" in isas else "neon", "sse9"):
        assert f"NONLIN_ISA is '{lacking}'" in python(show, NONLIN_ISA=lacking, check=False)


@pytest.mark.heavy
def test_the_default_number_of_threads(python):
    assert python(THREADS, NONLIN_NUM_THREADS="5", OMP_NUM_THREADS="3") == "5"
    assert python(THREADS, OMP_NUM_THREADS="3,2") == "3"
    assert python(THREADS, OMP_NUM_THREADS="junk") == str(usable_cpus())
    assert python(THREADS, OMP_PROC_BIND="true") == str(usable_cpus())


@linux_only
def test_the_default_number_of_threads_follows_the_affinity(python):
    one_cpu = min(os.sched_getaffinity(0))
    assert python(f"import os; os.sched_setaffinity(0, [{one_cpu}]); {THREADS}") == "1"


@pytest.mark.parametrize(
    ("name", "value"),
    [("NONLIN_NUM_THREADS", "0"), ("NONLIN_NUM_THREADS", "two"), ("NONLIN_CACHE_MB", "-1")],
)
def test_a_bad_setting_fails_the_import(python, name, value):
    assert f"{name} is '{value}'; expected" in python(THREADS, check=False, **{name: value})


@pytest.mark.parametrize(
    ("membership", "files", "quota"),
    [
        ("0::/", {"cpu.max": "250000 100000"}, 3),
        ("0::/a/b", {"a/cpu.max": "50000 100000", "a/b/cpu.max": "max 100000"}, 1),
        ("0::/", {"cpu.max": "max 100000"}, 64),
        ("2:cpu,cpuacct:/", {"cpu/cpu.cfs_quota_us": "400", "cpu/cpu.cfs_period_us": "100"}, 4),
        ("2:cpu:/\n0::/", {"cpu/cpu.cfs_quota_us": "-1", "cpu/cpu.cfs_period_us": "100"}, 64),
    ],
)
def test_cgroup_quotas(tmp_path, monkeypatch, membership, files, quota):
    monkeypatch.setattr(nl._core, "openmp_cpus", lambda: 64)
    files = {f"sys/fs/cgroup/{name}": text for name, text in files.items()}
    for name, text in {"proc/self/cgroup": membership, **files}.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text + "\n")
    assert usable_cpus(tmp_path) == quota


def test_set_num_threads():
    nl.set_num_threads(3)
    for bad, error in ((0, ValueError), (1025, ValueError), (2.0, TypeError), ("2", TypeError)):
        with pytest.raises(error, match="set_num_threads: n is"):
            nl.set_num_threads(bad)
    assert nl.get_num_threads() == nl.info()["threads"] == 3


def test_importing_changes_nothing(python):
    code = """
import sys, numpy as np, nonlin
print(np.float32(1e-40) * np.float32(0.5) > 0)
print(sorted({"ml_dtypes", "scipy", "torch", "jax"} & sys.modules.keys()))
"""
    assert python(code) == "True\n[]"


@linux_only
def test_importing_starts_no_thread_and_loads_no_blas(python):
    code = """
import os, numpy
threads = len(os.listdir("/proc/self/task"))
import nonlin
print(len(os.listdir("/proc/self/task")) - threads, "nonlin_blas" in open("/proc/self/maps").read())
"""
    assert python(code) == "0 False"
