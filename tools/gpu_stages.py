"""Build and test the CUDA backend on a machine that has a GPU, with no network.

A failure does not stop the run. Each stage has a time limit and a log, and a line in summary.txt.
"""

import argparse
import contextlib
import math
import os
import shlex
import signal
import subprocess
import sys
import time
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
WHEELS = ROOT / "build/wheels"
BUILD_TOOLS, OBJECTS, SITE = (ROOT / "build/gpu" / name for name in ("tools", "objects", "site"))
FAILURE_LINES = 8

ENVIRONMENT = {
    "NONLIN_CUDA": "1",
    "NONLIN_TEST_GPU": "1",
    "PYTHONUNBUFFERED": "1",
    # With xdist, a plugin such as pytest-benchmark warns, and our warnings are errors.
    "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1",
    # Each process that starts JAX would take three quarters of the GPU's memory.
    "XLA_PYTHON_CLIENT_PREALLOCATE": "false",
}

#: The most telling come first. A compilation takes seconds, so only what it can fuse gets one.
BENCHMARKS = {
    "model": "--only llama host_time",
    "compiled": "--only cross_entropy gated rms_norm layer_norm masked_softmax",
    "eager": "--skip llama host_time --eager",
}


@dataclass(frozen=True)
class Stage:
    seconds: int
    #: Shell commands by name. Each runs, whatever became of those before it.
    commands: dict[str, str]
    python_path: Path = SITE


def stages(only: list[str]) -> dict[str, Stage]:
    python = shlex.quote(sys.executable)
    wheels, tools, objects, site = (
        shlex.quote(str(path)) for path in (WHEELS, BUILD_TOOLS, OBJECTS, SITE)
    )
    install = f"{python} -m pip install --no-index --no-deps --no-compile --target"
    build = (
        # After a failed build, no stage should test the one before it.
        f"set -e; rm -rf {site}; "
        # Installing the same pybind11 again would have all that includes it compiled again.
        f"if ! ls {wheels} | cmp -s - {tools}/wheels.txt; then rm -rf {tools}; "
        f"{install} {tools} {wheels}/*.whl; ls {wheels} >{tools}/wheels.txt; fi; "
        f"{install} {site} --verbose --no-build-isolation -Cbuild-dir={objects} "
        # CMake would prefer the machine's own pybind11, which may be too old.
        f"-Ccmake.define.pybind11_DIR={tools}/pybind11/share/cmake/pybind11 ."
    )
    pytest = (
        f"{python} -m pytest -p xdist.plugin --numprocesses auto --maxprocesses 8 -m gpu --quiet "
        "--tb=short -rsfE --continue-on-collection-errors -o faulthandler_timeout=60"
    )
    sanitize = "compute-sanitizer --error-exitcode 1 --tool"
    kernels = f"{python} tests/cuda/every_kernel.py"
    parts = {"run.py": shlex.join(["--only", *only])} if only else BENCHMARKS
    benchmarks = {name: f"{python} benchmarks/run.py gpu {part}" for name, part in parts.items()}
    return {
        "build": Stage(470, {"pip": build}, BUILD_TOOLS),
        "smoke": Stage(
            120,
            {
                "nvidia-smi": "nvidia-smi --query-gpu=name,driver_version --format=csv,noheader",
                "backends": f"{python} -m nonlin",
                "pytest": f"{pytest} --sample=1",
            },
        ),
        "tests": Stage(470, {"pytest": f"{pytest} --durations 10"}),
        "sanitizer": Stage(
            470, {tool: f"{sanitize} {tool} {kernels}" for tool in ("memcheck", "racecheck")}
        ),
        "sweep": Stage(470, {"on_gpu.py": f"{python} -m tools.sweep.on_gpu"}),
        "benchmark": Stage(470, benchmarks),
    }


def run(command: str, environment: dict[str, str], log: Path, seconds: float) -> str:
    """Appends the command's output to the log, and says how it ended."""
    if seconds <= 0:
        return "NOT RUN, no time left"
    with log.open("a") as output:
        process = subprocess.Popen(
            ["bash", "-c", command],
            cwd=ROOT,
            env=environment,
            stdin=subprocess.DEVNULL,
            stdout=output,
            stderr=output,
            start_new_session=True,
        )
    try:
        status = process.wait(seconds)
        return f"FAILED with status {status}" if status else "passed"
    except subprocess.TimeoutExpired:
        return "TIMED OUT"
    finally:
        # The whole group, as a worker that is left over would hold the GPU during the next stage.
        with contextlib.suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)


def run_stage(name: str, stage: Stage, folder: Path, deadline: float) -> Iterator[tuple[bool, str]]:
    """For each command, whether it passed and its entry in the summary."""
    deadline = min(deadline, time.monotonic() + stage.seconds)
    path = filter(None, [str(stage.python_path), os.environ.get("PYTHONPATH")])
    environment = os.environ | ENVIRONMENT | {"PYTHONPATH": os.pathsep.join(path)}
    log = folder / f"{name}.log"
    log.write_text("")
    for index, (label, command) in enumerate(stage.commands.items()):
        with log.open("a") as output:
            print("$", command, file=output)
        offset, start = log.stat().st_size, time.monotonic()
        # With equal shares, a command that hangs leaves time for the next.
        share = (deadline - start) / (len(stage.commands) - index)
        outcome = run(command, environment, log, share)
        lines = log.read_bytes()[offset:].decode(errors="replace").strip().splitlines()
        passed = outcome == "passed"
        last = [f"    {line[:160]}" for line in lines[-(1 if passed else FAILURE_LINES) :]]
        heading = f"{name}, {label}: {outcome} ({time.monotonic() - start:.0f} s)"
        yield passed, "\n".join([heading, *last])


def main() -> None:
    names = list(stages([]))
    parser = argparse.ArgumentParser(prog="./dev gpu", description=__doc__)
    parser.add_argument("stages", nargs="*", help=f"of {', '.join(names)} (default: all)")
    parser.add_argument(
        "--out",
        type=Path,
        default=ROOT / "build/gpu/report",
        metavar="FOLDER",
        help="for the summary and the logs (default: build/gpu/report)",
    )
    parser.add_argument(
        "--seconds", type=float, default=math.inf, help="a time limit for the whole run"
    )
    parser.add_argument(
        "--only", nargs="+", default=[], metavar="NAME", help="the functions to benchmark"
    )
    options = parser.parse_args()
    chosen = options.stages or names
    if unknown := set(chosen).difference(names):
        parser.error(f"no such stage: {', '.join(sorted(unknown))}")
    if "build" in chosen and not any(WHEELS.glob("*.whl")):
        parser.error("build/wheels has no wheels; run ./dev gpu-wheels where there is a network")
    if "build" not in chosen and not SITE.exists():
        parser.error("nothing is built; add the stage build")

    # As an exception, the signal stops the running command too.
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    deadline, failed = time.monotonic() + options.seconds, False
    options.out.mkdir(parents=True, exist_ok=True)
    with (options.out / "summary.txt").open("w") as summary:
        for name in chosen:
            stage = stages(options.only)[name]
            for passed, entry in run_stage(name, stage, options.out, deadline):
                failed |= not passed
                for file in (sys.stdout, summary):
                    print(entry, file=file, flush=True)
    sys.exit(failed)


if __name__ == "__main__":
    main()
