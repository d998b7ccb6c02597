"""Bad calls get an error that names the cause, and overwrite nothing."""

from functools import partial

import nonlin as nl
import numpy as np
import pytest
from arrays import activation_of, every_activation
from records import DEFAULT_CASES

X = np.ones(3, np.float32)


def assert_refused(error, message, call, *args, **kwargs):
    out = np.full(3, 7, np.float32)
    for extra in ({}, {"out": out}):
        with pytest.raises(error, match=message):
            call(*args, **kwargs, **extra)
    assert (out == 7).all()


@every_activation
def test_arrays_of_a_wrong_type(case):
    activation, name = activation_of(case), case.record.name
    wrong = [X + 1j, 1j, X.astype(np.longdouble), X.astype(object), ["a"], b"1", None, {1: 2}]
    for bad in (
        *wrong,
        np.ma.array(X),
        np.zeros(3, "M8[s]"),
        np.zeros(3, "m8[s]"),
        np.zeros(3, "f,f"),
    ):
        assert_refused(TypeError, f"^{name}: x .*expected", activation, bad)
        assert_refused(TypeError, f"^{name}.backward: dy ", activation.backward, bad, x=X)


@pytest.mark.parametrize("case", [case for case in DEFAULT_CASES if case.args], ids=str)
def test_bad_parameters(case):
    activation = activation_of(case)
    bad = [(ValueError, dict(zip(case.params, args, strict=True))) for args in case.record.refused]
    for name in case.params:
        bad += [(TypeError, {name: value}) for value in (None, [1.0], 1j, np.ones(1), 1 + 0j)]
        if name != "ties":
            bad += [(TypeError, {name: "1"}), (ValueError, {name: np.nan})]
        if name not in ("ties", "threshold", "t_min", "t_max"):
            bad += [(ValueError, {name: np.inf}), (ValueError, {name: -np.inf})]
    for error, params in bad:
        message = f"^{case.record.name}.*: {next(iter(params))} is .*expected"
        assert_refused(error, message, activation, X, **params)
        assert_refused(error, message, activation.backward, X, x=X, **params)
        with pytest.raises(error, match=message):
            activation.with_params(**params)


def test_parameters_are_checked_after_rounding():
    assert_refused(ValueError, "alpha is 1e\\+300; .* finite in float32", nl.elu, X, 1e300)
    assert_refused(ValueError, "beta is 0 in the compute type", nl.softplus, X, 1e-60)
    assert nl.elu(np.ones(1), 1e300) == 1


def test_wrong_arguments():
    nl.elu(X, 2.0)  # The shortcut now remembers this value.
    assert_refused(TypeError, "^elu: got the unknown parameter 'beta'", nl.elu, X, beta=2.0)
    assert_refused(TypeError, "^elu: got 2 parameters by position", nl.elu, X, 2.0, 2.0)
    assert_refused(TypeError, "^elu: got alpha by position and by name", nl.elu, X, 2.0, alpha=2.0)
    assert_refused(TypeError, "^relu: got 1 parameters by position; expected none", nl.relu, X, X)
    assert_refused(TypeError, "^axpb: got 4 parameters", nl.axpb, X, 1, 2, 3, 4)
    assert_refused(TypeError, "^relu: .*x", nl.relu)
    assert_refused(TypeError, "^relu.backward: .*dy", nl.relu.backward, x=X)
    assert_refused(TypeError, "^relu.backward: .*by name", nl.relu.backward, X, X)
    assert_refused(TypeError, "unknown parameter 'self'", nl.elu, X, self=1)


@every_activation
def test_backward_says_what_it_lacks(case):
    backward, saves = activation_of(case).backward, case.record.saves
    if case.record.reads_nothing(*case.args):
        assert backward(X).shape == backward(X, y=X).shape == X.shape
        return
    assert_refused(
        TypeError, f"got no x; expected {'x or y' if saves == 'y' else 'x'}$", backward, X
    )
    if saves == "x":
        assert_refused(TypeError, "got only y; expected x$", backward, X, y=X)


def test_double_backward_takes_one_saved_array():
    with pytest.raises(TypeError, match=r"tanh\.double_backward: got both x and y"):
        nl.tanh.double_backward(X, X, x=X, y=X)


def test_gradients_must_broadcast_to_the_saved_array():
    for dy in (np.ones(2), np.ones((2, 3)), np.ones((1, 3))):
        assert_refused(ValueError, r"dy has shape .* of x, \(3,\)", nl.gelu.backward, dy, x=X)
    with pytest.raises(ValueError, match=r"ddx has shape \(2,\); .* of y, \(3,\)"):
        nl.tanh.double_backward(np.ones(2), X, y=X)
    with pytest.raises(ValueError, match=r"ddx has shape \(2,\) and dy has shape \(3,\)"):
        nl.identity.double_backward(np.ones(2), X)


def test_ragged_lists():
    assert_refused(ValueError, "^relu: x cannot be made into an array", nl.relu, [[1], [2, 3]])


def test_a_result_that_cannot_be_allocated():
    with pytest.raises(MemoryError):
        nl.relu(np.broadcast_to(np.float32(1), 2**58))
    assert nl.relu(np.ones(100_000)).sum() == 100_000


@pytest.mark.parametrize(
    ("function", "args", "name", "advice"),
    [
        (nl.softmax, [X], "dim", "calls it axis"),
        (partial(nl.log_softmax.backward, y=X), [X], "dim", "calls it axis"),
        (nl.softmax_passthrough.backward, [X], "dim", "calls it axis"),
        (nl.cross_entropy, [X, 0], "ignore_class", "calls it ignore_index"),
        (nl.cross_entropy.backward, [1, X, 0], "size_average", "calls it reduction"),
        (nl.cross_entropy.value_and_grad, [X, 0], "from_logits", "always takes logits"),
        (nl.lrn, [X], "bias", "calls it k"),
        (nl.lrn.backward, [X, X], "depth_radius", r"size=2 \* depth_radius"),
        (nl.bilinear, [X, X, X], "act", "calls it activation"),
        (nl.bilinear.backward, [X, X, X, X], "output", "calls it y"),
        (nl.gelu, [X], "approximate", "gelu_tanh is"),
        (partial(nl.gelu.backward, x=X), [X], "approximate", "gelu_tanh is"),
        (nl.leaky_relu, [X], "negative_slope", "calls it alpha"),
        (nl.leaky_relu, [nl.Tensor(X)], "negative_slope", "calls it alpha"),
        (nl.leaky_relu.with_params, [], "negative_slope", "calls it alpha"),
        (nl.softshrink, [X], "lambd", "calls it threshold"),
        (nl.brelu, [X], "min_val", "calls it t_min"),
        (nl.relu, [X], "inplace", "out=x"),
        (nl.Tensor(X).sum, [], "dim", "calls it axis"),
        (nl.Tensor(X).mean, [], "keepdim", "calls it keepdims"),
    ],
)
def test_another_librarys_name_gets_ours(function, args, name, advice):
    with pytest.raises(TypeError, match=f"got the unknown .* '{name}'; expected .*; .*{advice}"):
        function(*args, **{name: 1})


def test_no_advice_names_what_the_function_lacks():
    for name in ("dim", "negative_slope", "approximate"):
        assert_refused(TypeError, "expected none$", nl.relu, X, **{name: 1})
    with pytest.raises(TypeError, match=r"^cross_entropy\.backward: .*'inplace'; expected [^;]*$"):
        nl.cross_entropy.backward(1, X, 0, inplace=True)
