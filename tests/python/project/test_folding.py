"""The helpers that make the tests quick hide no failure."""

import numpy as np
import pytest
from folding import looped, shared


def test_a_loop_names_every_value_that_fails_or_skips():
    @looped("number", range(5))
    def check(number, wrong):
        if number == 3:
            pytest.skip()
        assert number != wrong

    with pytest.raises(AssertionError, match=r"where number is 1, 3$"):
        check(wrong=1)


def test_a_result_is_shared_only_between_equal_arguments():
    scaled, x = shared(lambda x, by: x * by), np.zeros(2)
    first = scaled(x, by=2)
    assert scaled(x.copy(), by=2) is first
    assert not first.flags.writeable
    assert scaled(x.view(np.int64), by=2).dtype == np.int64
    assert scaled(x[None], by=2).shape == (1, 2)
    x[1] = 1
    assert [scaled(x, by=by).tolist() for by in (2, 3)] == [[0, 2], [0, 3]]
