"""Repeated eager calls on PyTorch's tensors: little Python, and the results of the first call."""

import gc
import inspect
import os
import weakref
from contextlib import nullcontext
from functools import partial
from unittest import mock

import nonlin as nl
import nonlin.torch as nt
import pytest
import torch
from mirrored_calls import CASES
from nonlin import _core
from nonlin._ops import rows
from planning import OFTEN, often, python_frames, the_long_way
from systems import linux_only
from torch.fx.experimental.proxy_tensor import make_fx
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode
from torch_support import needs_torch, normal

OURS = os.path.dirname(nl.torch.__path__[0])
IN_PLACE = [
    (name, module, shapes, options | {"inplace": True})
    for name, module, shapes, options in CASES
    if "inplace" in inspect.signature(getattr(nt, name)).parameters
]


def leaves(shapes, seed=0):
    generator = torch.Generator().manual_seed(seed)
    return [torch.randn(shape, generator=generator).requires_grad_() for shape in shapes]


def step(function, tensors):
    y = function(*(tensor * 1 for tensor in tensors))
    return y, *torch.autograd.grad(y, [t for t in tensors if t.requires_grad], y.detach() + 1)


@pytest.mark.parametrize("batch", [3, 15_000])
@pytest.mark.parametrize(("name", "_", "shapes", "options"), CASES + IN_PLACE)
def test_a_step_makes_few_python_calls_and_gives_the_same_bits(name, _, shapes, options, batch):
    batched = 2 if name == "bilinear" or name.endswith(("entropy", "logits")) else 1
    shapes = [(batch, *shape[1:]) if at < batched else shape for at, shape in enumerate(shapes)]

    def call(seed):
        tensors = leaves(shapes, seed)
        if name.endswith(("entropy", "logits")):
            tensors[1].requires_grad_(False)
        return lambda: step(lambda *given: getattr(nt, name)(*given, **options), tensors)

    often(call(0))
    assert 0 < python_frames(call(1), OURS) <= 60
    for got, wanted in zip(call(1)(), the_long_way(call(1)), strict=True):
        assert torch.equal(got, wanted)
        assert got.stride() == wanted.stride()


STEPS = {
    "probabilities": lambda m, x, p: m.cross_entropy(x, p),
    "weighted probabilities": lambda m, x, p: m.cross_entropy(
        x, p, torch.arange(3.0), reduction="none", label_smoothing=0.1
    ),
    "binary targets": lambda m, x, p: m.binary_cross_entropy_with_logits(x, p),
    "weighted binary targets": lambda m, x, p: m.binary_cross_entropy_with_logits(
        x, p, torch.arange(3.0)
    ),
    "relu of a view": lambda m, x, p: m.relu(x[1:], inplace=True).sum() + x * p,
    "silu of a view": lambda m, x, p: m.silu(x[1:], inplace=True).sum() + x * p,
    "out": lambda m, x, p: nl.gelu(x, out=p[:]) if m is nt else p.copy_(F.gelu(x)),
    "out of a norm": lambda m, x, p: (
        (nl.layer_norm(x, out=p) if m is nt else p.copy_(F.layer_norm(x, (3,)))) + x
    ),
}


@pytest.mark.parametrize("function", STEPS.values(), ids=STEPS)
def test_gradients_of_targets_and_writes_make_few_python_calls_too(function):
    def call(module, seed):
        x, p = leaves([(4, 3)] * 2, seed)
        y = function(module, x * 1, p * 1)
        return y, *torch.autograd.grad(y, (x, p), y.detach() + 1, materialize_grads=True)

    often(lambda: call(nt, 0))
    # An older PyTorch may not say whether its compiler is on, and then each key takes two calls.
    most = 60 if torch.__version__ >= "2.13" else 80
    assert 0 < python_frames(lambda: call(nt, 1), OURS) <= most
    torch.testing.assert_close(call(nt, 1), call(F, 1))


@needs_torch("2.13", "an older PyTorch may not say whether its compiler is on")
def test_a_repeated_call_runs_one_python_function():
    x, labels = torch.ones(4, 10), torch.arange(4)
    for call in (lambda: nt.softmax(x, -1), lambda: nt.cross_entropy(x, labels)):
        often(call)
        assert python_frames(call, OURS) == 1


@pytest.mark.parametrize("mode", [nullcontext, lambda: torch.device("cpu")], ids=["none", "device"])
def test_a_plan_is_only_for_tensors_whose_memory_holds_their_values(mode):
    """Under a mode, the key reads a tensor's attributes, as it does with an old PyTorch."""
    (x,) = (t.float() for t in normal((2, 6)))
    freed = torch.ones(3, 6)[1:]
    freed.untyped_storage().resize_(0)
    with mode():
        often(lambda: (nt.relu(x), nl.relu(x)))
        for other in (torch._neg_view(x), x.T.contiguous().T, x.bfloat16(), x.half(), x[:1]):
            assert torch.equal(nt.relu(other), F.relu(other))
        assert not nt.relu(torch._efficientzerotensor(2, 6)).any()
        assert torch.equal(nt.relu(x.to_sparse()).to_dense(), F.relu(x))
        with pytest.raises(ValueError, match="freed"):
            nl.relu(freed)


def test_a_plan_follows_autocast_and_inference_mode():
    x, slope = torch.ones(4, 3), torch.ones(1)
    for _ in range(2):
        for dtype in (None, torch.bfloat16, torch.float16):
            with torch.autocast("cpu", dtype, enabled=bool(dtype)):
                for given in (x, x.bfloat16()):
                    for name, others in (("cross_entropy", [given]), ("silu", [])):
                        found = often(partial(getattr(nt, name), given, *others))
                        assert found.dtype is getattr(F, name)(given, *others).dtype
                assert often(lambda: nt.prelu(x, slope)).dtype is F.prelu(x, slope).dtype
    for given in (x, torch.ones(512, 512)):
        for is_on in (False, True, False):
            with torch.inference_mode(is_on):
                assert often(partial(nt.relu, given)).is_inference() == is_on


@pytest.mark.parametrize("call", [lambda m, x: m.sigmoid(x), lambda m, x: m.silu(x, inplace=True)])
def test_inference_mode_records_nothing_even_under_enable_grad(call):
    def inferred(module):
        (x,) = leaves([(4, 3)])
        with torch.inference_mode(), torch.enable_grad():
            return call(module, x)

    often(lambda: call(nt, leaves([(4, 3)])[0] * 1))
    expected = inferred(F)
    for found in (inferred(nt), often(lambda: inferred(nt))):
        torch.testing.assert_close(found, expected)
        assert (found.grad_fn, found.requires_grad) == (None, expected.requires_grad)


def test_a_trace_before_dispatch_sees_a_call_that_has_a_plan():
    x, other = normal((4, 3), (4, 3))
    with torch.device("cpu"):
        often(lambda: nt.gelu(x))
    graph = make_fx(lambda x: nt.gelu(x), pre_dispatch=True)(x)
    assert "nonlin.call" in graph.code
    torch.testing.assert_close(graph(other), F.gelu(other))


def test_results_that_are_still_held_cost_no_python_calls():
    x, weight, bias = leaves([(512, 512), 512, 512])
    held = [nt.layer_norm(x, (512,), weight, bias) for _ in range(100)]
    call = lambda: step(lambda *t: nt.layer_norm(t[0], (512,), *t[1:]), [x, weight, bias])  # noqa: E731
    often(call)
    assert python_frames(call, OURS) <= 60
    assert len({y.data_ptr() for y in held}) == 100


@pytest.mark.parametrize("name", ["relu", "silu"])
def test_a_planned_write_keeps_pytorchs_rules(name):
    ours, theirs = getattr(nt, name), getattr(F, name)
    (leaf,) = leaves([(4, 3)])
    often(lambda: ours(leaf * 1, inplace=True))
    often(lambda: ours(torch.ones(4, 3), inplace=True))

    before = leaf.detach().clone()
    with pytest.raises(RuntimeError, match="leaf"):
        ours(leaf, inplace=True)
    assert torch.equal(leaf, before)
    with torch.inference_mode():
        frozen = torch.ones(4, 3)
    with pytest.raises(RuntimeError, match="inference"):
        ours(frozen, inplace=True)
    for saved in (leaf * 1, torch.ones(4, 3)):
        product = leaf * saved
        ours(saved, inplace=True)
        with pytest.raises(RuntimeError, match="inplace"):
            product.sum().backward()

    def derivatives(function, view):
        h = leaf * 2
        function(view(h), inplace=True)
        (first,) = torch.autograd.grad((h**3).sum(), leaf, create_graph=True)
        return first, *torch.autograd.grad(first.square().sum(), leaf)

    for view in (lambda h: h, lambda h: h.view(4, 3)):
        found = often(lambda view=view: derivatives(ours, view))
        torch.testing.assert_close(found, derivatives(theirs, view), rtol=1e-4, atol=1e-5)


def test_a_plan_is_for_the_tensors_that_want_a_gradient():
    x, weight = leaves([(4, 64), 64])
    for wanted in ([x, weight], [x], [weight]):
        given = [t if any(t is w for w in wanted) else t.detach() for t in (x, weight)]
        found, expected = (
            often(lambda f=f, given=given: step(lambda a, b: f(a, (64,), b), given))
            for f in (nt.layer_norm, F.layer_norm)
        )
        torch.testing.assert_close(found, expected, rtol=1e-4, atol=1e-5)
    with torch.no_grad():
        assert not often(lambda: nt.layer_norm(x, (64,), weight)).requires_grad


def test_planned_labels_from_numpy_are_still_copied():
    (x,), labels = leaves([(4, 3)]), torch.tensor([0, 1, 2, 0])
    array = labels.numpy().copy()
    loss = often(lambda: nl.cross_entropy(x, array))
    array[:] = 1
    expected = torch.autograd.grad(F.cross_entropy(x, labels), x)
    torch.testing.assert_close(torch.autograd.grad(loss, x), expected)


@linux_only
def test_a_large_plan_follows_pytorchs_threads(python):
    code = f"""if True:
        import os, torch, nonlin as nl, nonlin.torch as nt
        nl.set_num_threads(2), torch.set_num_threads(1)
        x = torch.ones(512, 1024)
        count = len(os.listdir("/proc/self/task"))
        for threads in (1, 2):
            torch.set_num_threads(threads)
            [nt.gelu(x) for _ in range({OFTEN})]
            print(len(os.listdir("/proc/self/task")) > count)"""
    assert python(code).split() == ["False", "True"]


@pytest.mark.parametrize("norm", [nl.layer_norm, nl.rms_norm])
@pytest.mark.parametrize("kind", ["torch", "Tensor"])
@pytest.mark.parametrize(("shape", "axis"), [((9, 700), -1), ((64, 5, 3), 0), ((2, 70_000), 1)])
def test_a_norms_backward_takes_the_forwards_moments(norm, kind, shape, axis):
    x, dy = (t.float().numpy() for t in normal(shape, shape))
    x[0], x[1] = x[0] * 1e30, x[1] + 1e4
    make, grad = (nl.Tensor, nl.grad) if kind == "Tensor" else (torch.tensor, torch.autograd.grad)
    leaf = make(x, requires_grad=True)

    def gradient():
        return grad((norm(leaf, axis=axis) * make(dy)).sum(), [leaf])[0].numpy()

    with mock.patch.object(rows, "run", wraps=rows.run) as run:
        first = the_long_way(gradient)
    (known,) = [c.kwargs["known_moments"] for c in run.call_args_list if "backward" in c.args[1]]
    assert known.shape[0] == _core.MOMENTS
    expected = norm.backward(dy, x, axis=axis).x
    for found in (first, often(gradient)):
        assert found.tobytes() == expected.tobytes()


def test_a_checkpoint_may_run_again_by_another_path():
    (x,) = leaves([(4, 64)])
    with FlopCounterMode(display=False):
        y = checkpoint(lambda h: nt.layer_norm(h, (64,)).sin(), x, use_reentrant=False)
    expected = torch.autograd.grad(F.layer_norm(x, (64,)).sin().sum(), x)
    torch.testing.assert_close(torch.autograd.grad(y.sum(), x), expected)


def test_making_a_plan_leaves_no_result_to_the_garbage_collector():
    (x,) = leaves([(11, 13)])
    gc.disable()
    try:
        assert not any(weakref.ref(nt.mish(x))() is not None for _ in range(OFTEN))
    finally:
        gc.enable()


def test_a_call_that_warns_does_so_every_time():
    (x,) = leaves([(7, 5)])
    for call in (lambda: nt.softmax(x), lambda: nt.cross_entropy(x, x.detach(), reduce=False)):
        with pytest.warns(UserWarning, match="deprecated") as caught:
            often(call)
        assert len(caught) == OFTEN
    with pytest.warns(UserWarning, match="deprecated") as caught:
        nt.softmax(x)
    assert caught[0].filename == __file__
