"""An activation as an object."""

import copy
import inspect
import pickle
import pydoc

import nonlin as nl
import numpy as np
import pytest
from arrays import activation_of, assert_same_bits, every_activation, every_case, normal

LAYERS = ("softmax", "log_softmax", "softmax_passthrough", "cross_entropy", "lrn", "bilinear")
LAYERS += ("gated", "prelu", "logaddexp", "xlogy", "sigmoid_cross_entropy")
LAYERS += ("rms_norm", "layer_norm", "logsumexp", "linear_cross_entropy", "linear_log_probs")
LAYERS += ("attention",)


@pytest.mark.parametrize("name", LAYERS)
def test_a_layer_is_documented_and_can_be_pickled(name):
    layer = getattr(nl, name)
    assert pickle.loads(pickle.dumps(layer)) is layer
    assert layer.__doc__.splitlines()[0] in pydoc.render_doc(layer)
    assert next(iter(inspect.signature(layer).parameters)) in (
        "x",
        "x1",
        "a",
        "gate",
        "logits",
        "q",
    )


def test_the_public_names():
    others = {"ACTIVATIONS", "silu", "empty_cache", "get_num_threads", "info", "set_num_threads"}
    others |= {"Tensor", "from_dlpack", "backends", "use_backend", "BackendError", "SelectedRows"}
    others |= {"grad", "no_grad", "capture", "flush_subnormals", *LAYERS}
    public = {name for name in dir(nl) if not name.startswith("_")}
    # These two are there once they are imported.
    assert public - {"special", "torch"} == {*nl.ACTIVATIONS, *others}
    assert nl.silu is nl.swish
    with pytest.raises(TypeError):
        nl.ACTIVATIONS["mine"] = nl.relu


@every_activation
def test_what_it_says_of_itself(case):
    activation, record = activation_of(case), case.record
    assert getattr(nl, record.name) is activation
    assert (activation.__name__, activation.saves) == (record.name, record.saves)
    assert activation.params == record.defaults
    assert activation.__doc__.splitlines()[0] in pydoc.render_doc(activation)
    params = "".join(f"{name}={value!r}, " for name, value in record.defaults.items())
    assert str(inspect.signature(activation)) == f"(x, {params}*, out=None)"
    assert (
        str(inspect.signature(activation.backward)) == "(dy, *, x=None, y=None, out=None, **params)"
    )


@every_case
def test_parameters_by_position_by_name_and_as_defaults(case):
    activation, x = activation_of(case), normal(50)
    expected = activation(x=x, **case.params)
    changed = activation.with_params(**case.params)
    assert changed.params == case.params
    for same in (changed, pickle.loads(pickle.dumps(changed)), copy.deepcopy(changed)):
        assert_same_bits(same(x), expected)
        assert_same_bits(same.backward(x, x=x), activation.backward(dy=x, x=x, **case.params))
    assert_same_bits(activation(x, *case.args), expected)
    assert_same_bits(activation(x, **case.params), expected)
    assert_same_bits(changed(x, **case.record.defaults), activation(x))
    assert activation.params == case.record.defaults


def test_each_call_gets_its_own_parameters():
    x = np.array([2.0])
    calls = [({"a": 3}, 6), ({"p": 3}, 8), ({"b": 3}, 5), ({"a": 3.0}, 6), ({"b": 1, "a": 3}, 7)]
    for params, expected in calls * 2:
        assert nl.axpb(x, **params) == expected
    changing = np.array(1.0)
    for changing[()] in (1, 2):
        assert nl.axpb(x, changing) == 2 * changing


@every_activation
def test_a_pickle_holds_only_public_names(case):
    activation = activation_of(case)
    assert pickle.loads(pickle.dumps(activation)) is activation
    assert b"nonlin._" not in pickle.dumps(activation.with_params())


def test_params_cannot_change_the_activation():
    nl.elu.params["alpha"] = 5
    assert nl.elu.params == {"alpha": 1.0}
    assert repr(nl.elu.with_params(alpha=2)) == "<nonlin activation elu(alpha=2.0)>"


@pytest.mark.parametrize(
    ("shapes", "merged"),
    [
        (((None, 3), (8, None)), (8, 3)),
        ((None, [2, None]), (2, None)),
        (((np.int64(0),), None), (0,)),
        ((None, None), None),
        (((), ()), ()),
        (((4, None),), (4, None)),
    ],
)
def test_infer_shape(shapes, merged):
    assert nl.elu.infer_shape(*shapes) == merged


@pytest.mark.parametrize(
    ("shapes", "error"),
    [
        (((2, 3), (2, 4)), ValueError),
        (((2,), (2, None)), ValueError),
        (((-1,), None), ValueError),
        (((2.0,), None), TypeError),
        ((None, 3), TypeError),
    ],
)
def test_infer_shape_refuses(shapes, error):
    with pytest.raises(error, match=r"^elu\.infer_shape: .*put_shape is"):
        nl.elu.infer_shape(*shapes)
