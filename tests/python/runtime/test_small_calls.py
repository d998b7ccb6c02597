"""The short path that a small call takes once it has been made often: it changes nothing else."""

import copy
import inspect
import pickle
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import nonlin as nl
import nonlin.torch as nt
import numpy as np
import pytest
import torch
from arrays import LAYOUTS, activation_of, assert_same_bits, every_activation, every_type, normal
from every_function import CALLS
from nonlin import _core
from nonlin._ops.op import Op
from planning import OFTEN, often, python_frames, the_long_way
from torch.fx.experimental.proxy_tensor import make_fx

LABELS = np.array([0, 2, 1, 1])


KINDS = {"numpy": lambda array: array, "Tensor": nl.Tensor, "torch": torch.from_numpy}


@pytest.mark.parametrize("kind", KINDS)
def test_common_small_calls_run_little_python(kind):
    x, labels = KINDS[kind](normal((4, 3))), KINDS[kind](LABELS)
    for call in (lambda: nl.softmax(x, axis=1), lambda: nl.cross_entropy(x, labels)):
        often(call)
        assert python_frames(call) < 12 < python_frames(lambda call=call: the_long_way(call))


REMADE = {
    "string": lambda x: nl.cross_entropy(x, LABELS, reduction="SUM".lower()),
    "dtype": lambda x: nl.softmax(x.view(copy.deepcopy(x.dtype))),
    "dtype argument": lambda x: nl.cross_entropy(x, LABELS, dtype=copy.deepcopy(x.dtype)),
    "activation": lambda x: nl.gated(x, -x, nl.elu.with_params(alpha=2)),
}


def takes_a_plan(call):
    with mock.patch.object(Op, "compute", autospec=True, side_effect=Op.compute) as the_long_way:
        call()
    # `grad` ends by taking views, which no plan does.
    return all(each.args[0].function == "grad" for each in the_long_way.call_args_list)


@pytest.mark.parametrize("call", REMADE.values(), ids=REMADE)
def test_equal_arguments_share_a_plan_though_each_call_makes_them_anew(call):
    x = normal((4, 3))
    often(lambda: call(x))
    assert takes_a_plan(lambda: call(x))


def test_a_plan_is_for_one_activation_and_its_defaults():
    x = np.array([-1.0])
    for alpha in (2, 3):
        for name, y in (("elu", alpha * np.expm1(-1)), ("leaky_relu", -alpha)):
            gate = nl.ACTIVATIONS[name].with_params(alpha=alpha)
            assert often(lambda gate=gate: nl.gated(x, 1.0, gate)) == pytest.approx(y)


@pytest.mark.parametrize("kind", ["Tensor", "torch"])
def test_a_backward_gets_a_plan(kind):
    def step():
        y = nl.gated(nl.rms_norm(nl.tanh(x), weight), nl.softmax(nl.layer_norm(x, weight)))
        return grad(nl.cross_entropy(nl.gelu(y), labels), [x, weight])

    make, grad = (nl.Tensor, nl.grad) if kind == "Tensor" else (torch.tensor, torch.autograd.grad)
    x, weight = (make(normal(shape), requires_grad=True) for shape in ((4, 3), 3))
    labels = make(LABELS)
    often(step)
    assert takes_a_plan(step)


def test_calls_that_never_come_again_push_no_plan_out():
    x = normal((4, 3))
    often(lambda: nl.softmax(x))
    for scale in range(2, 1200):
        nl.softmax(x, scale=scale)
    assert takes_a_plan(lambda: nl.softmax(x))


def test_a_full_table_drops_only_the_plans_that_are_least_in_use():
    x = normal((4, 3))
    often(lambda: nl.softmax(x))
    for scale in range(2, 600):
        often(lambda scale=scale: nl.log_softmax(x, scale=scale))
        assert scale % 100 or takes_a_plan(lambda: nl.softmax(x))
    assert takes_a_plan(lambda: nl.softmax(x))
    assert not takes_a_plan(lambda: nl.log_softmax(x, scale=2))


def test_threads_that_share_the_plan_of_a_long_call_keep_their_own_results():
    def work(seed):
        x, weight = normal((64, 1024), seed=seed), normal(1024, seed=seed)
        call = lambda: nl.layer_norm.backward(x, x, weight)  # noqa: E731
        expected = the_long_way(call)
        for got in [call() for _ in range(3 * OFTEN)]:
            assert (type(got), got.bias) == (type(expected), None)
            assert_same_bits(got.x, expected.x)
            assert_same_bits(got.weight, expected.weight)
        return call

    with ThreadPoolExecutor(4) as pool:
        call, *_ = pool.map(work, range(4))
    assert python_frames(call) < 12


@pytest.mark.parametrize("name", CALLS)
@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("layout", ["contiguous", "fortran", "spread"])
def test_new_values_give_the_results_of_the_long_way(name, kind, layout):
    def arguments(seed):
        arrays = normal((4, 3), seed=seed), np.roll(LABELS, seed), normal((2, 3, 3), seed=seed)
        return [KINDS[kind](LAYOUTS[layout](array)) for array in arrays]

    results = [CALLS[name](*arguments(seed)) for seed in range(OFTEN)]
    for seed in (OFTEN - 3, OFTEN - 2, OFTEN - 1):
        expected = the_long_way(lambda seed=seed: CALLS[name](*arguments(seed)))
        for got, wanted in zip(results[seed], expected, strict=True):
            assert type(got) is type(wanted)
            assert_same_bits(got, wanted)
            assert np.asarray(got).strides == np.asarray(wanted).strides


@every_type
@pytest.mark.parametrize("layout", LAYOUTS.values(), ids=LAYOUTS)
def test_a_plan_is_for_one_type_and_layout(dtype, layout):
    plain = normal((5, 3), dtype)
    x = layout(plain)
    for array in (plain, x):
        assert_same_bits(often(lambda a=array: nl.softmax(a)), the_long_way(lambda: nl.softmax(x)))


def test_a_plan_is_for_one_value_of_each_option():
    x = normal((3, 3))
    for options in ({"axis": 0}, {"axis": 1}, {"axis": (0, 1)}, {"axis": 0, "coerce": True}):
        call = lambda options=options: nl.softmax(x, **options)  # noqa: E731
        assert_same_bits(often(call), the_long_way(call))
    often(lambda: nl.softmax(x, axis=1))
    for bad in (True, 1.0):
        with pytest.raises(TypeError, match="axis"):
            nl.softmax(x, axis=bad)


def test_an_array_as_a_parameter_is_read_every_time():
    x, alpha = nl.Tensor(-np.ones(3)), np.array(2.0)
    often(lambda: nl.leaky_relu(x, alpha))
    alpha[()] = 3
    assert nl.leaky_relu(x, alpha).numpy().tolist() == [-3] * 3


def test_one_array_twice_is_not_two_arrays():
    a, b = nl.Tensor(np.full(3, 2.0)), nl.Tensor(np.full(3, 5.0))
    assert often(lambda: a * a).numpy()[0] == 4
    assert often(lambda: a * b).numpy()[0] == 10
    assert (b * b).numpy()[0] == 25


def test_bad_labels_and_weights_are_still_found():
    x, labels, weight = normal((4, 3)), LABELS.copy(), np.ones(3, np.float32)
    often(lambda: nl.cross_entropy(x, labels, weight=weight))
    labels[2] = 3
    with pytest.raises(ValueError, match=r"cross_entropy.*3"):
        nl.cross_entropy(x, labels, weight=weight)
    labels[2], weight[0] = -100, 4
    call = lambda: nl.cross_entropy(x, labels, weight=weight)  # noqa: E731
    assert_same_bits(call(), the_long_way(call))


def test_the_settings_still_hold():
    x = nl.Tensor(np.float32([0, -95]), requires_grad=True)
    assert often(lambda: nl.log_softmax(x)).numpy()[0] < 0
    with nl.flush_subnormals():
        assert often(lambda: nl.log_softmax(x)).numpy()[0] == 0
    with nl.no_grad():
        assert not often(lambda: nl.softmax(x)).requires_grad
    captured = nl.capture(nl.softmax)
    captured(x)
    assert captured(nl.Tensor(np.float32([1, 1]))).numpy().tolist() == [0.5, 0.5]


def test_the_instruction_set_can_change():
    x = normal((4, 30))
    often(lambda: nl.softmax(x))
    _core.select_isa("portable")
    assert_same_bits(nl.softmax(x), the_long_way(lambda: nl.softmax(x)))


def test_the_tape_gives_the_same_gradients():
    def gradients(seed):
        x, w = (nl.Tensor(normal(s, seed=seed), requires_grad=True) for s in [(4, 3), (3, 3)])
        hidden = nl.tanh(nl.gelu(x @ w) * x - 0.5) / 3 + -nl.softmax(x).mean(0)
        return nl.grad(nl.cross_entropy(hidden, LABELS), [x, w])

    results = [gradients(seed) for seed in range(OFTEN)]
    for got, wanted in zip(results[-1], the_long_way(lambda: gradients(OFTEN - 1)), strict=True):
        assert_same_bits(got, wanted)


def test_the_tape_still_sees_a_write_to_what_it_saved():
    x = nl.Tensor(normal(3), requires_grad=True)
    y = often(lambda: nl.gelu(x))
    x.assign(0.0)
    with pytest.raises(RuntimeError, match="gelu"):
        nl.grad(y.sum(), [x])


@pytest.mark.parametrize("function", [nt.silu, nt.tanh, lambda x: nt.softmax(x, 0), nl.gelu])
def test_pytorch_still_sees_what_it_has_to(function):
    x = torch.from_numpy(normal((4, 3)))
    expected = often(lambda: function(x))
    leaf = x.clone().requires_grad_()
    first, *_, last = [torch.autograd.grad(function(leaf), leaf, x)[0] for _ in range(OFTEN)]
    assert torch.equal(first, last)
    assert torch.equal(function(torch.complex(x, -x).conj().imag), expected)
    with torch.inference_mode():
        assert function(x).is_inference()
    assert not function(x).is_inference()
    with torch.device("meta"):
        assert torch.equal(function(x), expected)
    graph = make_fx(lambda x: function(x))(x)
    assert torch.equal(graph(-x), function(-x))


def test_autocast_still_holds():
    x, labels = torch.from_numpy(normal((4, 3))).bfloat16(), torch.from_numpy(LABELS)
    assert often(lambda: nt.cross_entropy(x, labels)).dtype == torch.bfloat16
    with torch.autocast("cpu"):
        assert often(lambda: nt.cross_entropy(x, labels)).dtype == torch.float32


def test_many_threads_and_more_kinds_of_call_than_are_kept():
    def work(seed):
        for length in range(1, 200):
            x = normal((seed, length), seed=seed)
            first = nl.softmax(x)
            assert_same_bits(often(lambda x=x: nl.softmax(x)), first)

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(work, range(1, 5)))


@every_activation
@pytest.mark.parametrize("number", [float, np.float64, np.float32])
def test_a_number_gives_the_bits_of_an_array(case, number):
    activation = activation_of(case)
    for x in map(number, (0.3, -7.5, 0.0, np.inf, np.nan)):
        y, dx = activation(x), activation.backward(number(2), x=x)
        assert type(y) is type(dx) is np.array(x).dtype.type
        assert_same_bits(y, activation(np.array([x]))[0])
        assert_same_bits(dx, activation.backward(2.0, x=np.array([x]))[0])


def test_the_strides_do_not_change_with_the_path():
    x = torch.ones(2, 1, 4, 4).to(memory_format=torch.channels_last)
    assert {nt.relu(x).stride() for _ in range(OFTEN)} == {torch.relu(x).stride()}


@pytest.mark.parametrize(
    "duplicate",
    [copy.copy, copy.deepcopy, lambda f: pickle.loads(pytest.importorskip("cloudpickle").dumps(f))],
    ids=["copy", "deepcopy", "cloudpickle"],
)
def test_a_planned_method_is_copied_as_a_function_is(duplicate):
    x = nl.Tensor(np.float32([1, 3]))
    assert duplicate(nl.softmax.backward)([1.0, 0.0], y=[0.5, 0.5]).tolist() == [0.25, -0.25]
    assert duplicate(nl.Tensor.sum)(x).item() == duplicate(x.sum)().item() == 4
    assert duplicate(nl.Tensor.__mul__)(x, x).numpy().tolist() == [1, 9]


def test_a_planned_method_shows_its_arguments():
    assert inspect.getfullargspec(nl.Tensor.sum).args[:2] == ["self", "axis"]
