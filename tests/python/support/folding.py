"""Two ways to keep many cases quick."""

import functools
import inspect

import numpy as np
import pytest

_SHARED_RESULTS, _LARGEST_SHARED = 6, 1 << 22
_recent = {}


def looped(name, values):
    """As `parametrize`, for cases so quick that pytest's own work would take most of their time.

    They run as one test, with one set of fixtures. Its failure names every value that fails.
    """

    def decorate(test):
        @functools.wraps(test)
        def loop(**others):
            failures = []
            for value in values:
                try:
                    test(**others, **{name: value})
                except (Exception, pytest.fail.Exception, pytest.skip.Exception) as error:
                    failures.append((str(value), error))
            if failures:
                names, errors = zip(*failures, strict=True)
                raise AssertionError(f"fails where {name} is {', '.join(names)}") from errors[0]

        parameters = inspect.signature(test).parameters.values()
        loop.__signature__ = inspect.Signature([p for p in parameters if p.name != name])
        return loop

    return decorate


def shared(reference):
    """Keeps a reference's last few results, by the values of its arguments.

    The cases of a test on each of `kernels` follow one another, and so only the first computes.
    """

    @functools.wraps(reference)
    def remembering(*args, **options):
        if any(isinstance(arg, np.ndarray) and arg.size > _LARGEST_SHARED for arg in args):
            return reference(*args, **options)
        key = _by_value([reference, args, *options.items()])
        if key not in _recent:
            if len(_recent) == _SHARED_RESULTS:
                del _recent[next(iter(_recent))]
            _recent[key] = _read_only(reference(*args, **options))
        return _recent[key]

    return remembering


def _by_value(value):
    if isinstance(value, np.ndarray):
        return value.dtype, value.shape, value.tobytes()
    return tuple(map(_by_value, value)) if isinstance(value, (list, tuple)) else value


def _read_only(result):
    if isinstance(result, tuple):
        return tuple(map(_read_only, result))
    result.setflags(write=False)
    return result
