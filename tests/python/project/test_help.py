"""The page that `help` prints for each function."""

import doctest
import inspect
import pydoc
import re

import nonlin as nl
import numpy as np
import pytest
from accuracy import exact, formulas
from arrays import activation_of, every_activation, every_case
from nonlin import _core
from nonlin._ops.layer import Layer

LAYERS = [name for name, value in vars(nl).items() if isinstance(value, Layer)]


def page_of(function):
    return pydoc.render_doc(function, renderer=pydoc.plaintext)


def run_example(page):
    example = doctest.DocTestParser().get_doctest(page, {}, "help", None, 0)
    assert sum(bool(line.want) for line in example.examples) >= 2
    assert doctest.DocTestRunner().run(example, clear_globs=False).failed == 0
    return example.globs


@every_activation
def test_an_activation(case):
    activation, record = activation_of(case), case.record
    page = page_of(activation)
    assert f"{record.name}{inspect.signature(activation)}\n" in page
    for name, default in record.defaults.items():
        assert re.search(rf"^ +{name}  .* Default {default!r}\.$", page, re.M)
    needs = {"x": "needs x.", "y": "or else the result y.", None: "needs neither"}
    assert f"{record.name}.backward(dy, " in page
    assert needs[record.saves] in page
    assert "nan" not in page

    shown = run_example(page)
    expected = exact(formulas(case)[0], shown["x"], case.args)
    np.testing.assert_allclose(shown["y"], np.array(expected, float), rtol=1e-14)


@every_case
def test_an_activation_with_other_defaults(case):
    changed = activation_of(case).with_params(**case.params)
    assert f"{inspect.signature(changed)}\n" in page_of(changed)
    run_example(page_of(changed))


def test_infinite_defaults():
    run_example(page_of(nl.brelu.with_params(t_min=-np.inf, t_max=np.inf)))


def test_the_page_can_be_read_under_any_backend():
    token = _core.backend_choice.set("cudnn")  # use_backend() would need a GPU.
    try:
        page = page_of(nl.elu.with_params())
    finally:
        _core.backend_choice.reset(token)
    run_example(page)


@pytest.mark.parametrize("name", LAYERS)
def test_a_layer(name):
    layer = getattr(nl, name)
    page = page_of(layer)
    for each in inspect.signature(layer).parameters.values():
        assert re.search(rf"^ +(\w+, )*{each.name}(, \w+)*  +\S", page, re.M), each.name
        assert each.default is each.empty or f"{each.name}={each.default!r}" in page
    assert f"{name}.backward(" in page
    run_example(page)
