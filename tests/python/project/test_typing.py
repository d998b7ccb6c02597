"""What a type checker tells a user of the installed package, and that it is true."""

import runpy
import subprocess
import sys
import types
from pathlib import Path
from typing import Any, Literal, Union, get_args, get_origin

import nonlin as nl
import pytest
import typing_extensions

ROOT = Path(__file__).parents[3]
PROGRAMS = ROOT / "tests/python/data/typed"
STUB = Path(nl.__file__).with_suffix(".pyi")


def test_the_stub_is_up_to_date():
    written = runpy.run_path(str(ROOT / "tools/write_stub.py"))["stub"]()
    is_current = written == STUB.read_text()
    assert is_current, "run python tools/write_stub.py"


@pytest.fixture
def mypy(tmp_path, pytestconfig):
    """Outside the checkout and without its settings, which hide other libraries' types."""

    def check(program, settings=""):
        (tmp_path / "mypy.ini").write_text(f"[mypy]\nstrict = True\n{settings}")
        has_cache = pytestconfig.pluginmanager.has_plugin("cacheprovider")
        cache = pytestconfig.cache.mkdir(f"mypy-{program}") if has_cache else tmp_path / "cache"
        command = [sys.executable, "-m", "mypy", "--cache-dir", cache, PROGRAMS / f"{program}.py"]
        done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
        assert done.returncode == 0, done.stdout + done.stderr

    return check


@pytest.mark.heavy
def test_mypy_without_torch(mypy):
    mypy("numpy_user", "[mypy-torch.*]\nfollow_imports = skip\nfollow_imports_for_stubs = True")


@pytest.mark.heavy
def test_mypy_with_the_other_libraries(mypy):
    # These have no types, or take most of the time and have no say in an array's type.
    unread = "pandas scipy sympy matplotlib distributed jax._src.pallas jax.experimental"
    unread += " torch._dynamo torch._inductor torch._export torch._functorch torch.export torch.fx"
    unread += " torch._higher_order_ops torch.ao torch.distributed torch.onnx torch.testing"
    section = ",".join(f"{module}.*" for module in unread.split())
    mypy(
        "libraries_user", f"[mypy-{section}]\nfollow_imports = skip\nignore_missing_imports = True"
    )


def is_of(value, kind):
    origin, args = get_origin(kind), get_args(kind)
    if origin in (Union, types.UnionType):
        return any(is_of(value, each) for each in args if each is not Any)
    if origin is Literal:
        return value in args
    if origin is tuple:
        return isinstance(value, tuple) and all(map(is_of, value, args))
    return kind is Any or isinstance(value, origin or kind)


@pytest.mark.parametrize(
    "program", ["numpy_user", pytest.param("libraries_user", marks=pytest.mark.heavy)]
)
def test_the_types_are_true(program, monkeypatch):
    def assert_type(value, kind):
        assert is_of(value, kind)

    monkeypatch.setattr(typing_extensions, "assert_type", assert_type)
    for mistake in runpy.run_path(str(PROGRAMS / f"{program}.py"))["MISTAKES"]:
        with pytest.raises((TypeError, ValueError, AttributeError, KeyError)):
            mistake()


def test_the_version():
    assert f'\nversion = "{nl.__version__}"\n' in (ROOT / "pyproject.toml").read_text()
