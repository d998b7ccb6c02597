"""nonlin's own functions on PyTorch's tensors: memory, types, writes and misuse."""

import warnings

import nonlin as nl
import numpy as np
import pytest
import torch
from nonlin._device.device import Device, Host
from nonlin._interop.torch import gpus, memory
from systems import linux_only
from torch_support import CALLS, normal

FLOAT_TYPES = [torch.float16, torch.bfloat16, torch.float32, torch.float64]


def as_numpy(tensor):
    if tensor.dtype is torch.bfloat16:
        return tensor.detach().float().numpy().astype(pytest.importorskip("ml_dtypes").bfloat16)
    return tensor.detach().numpy()


def assert_same_bits(tensor, array):
    assert type(tensor) is torch.Tensor
    np.testing.assert_array_equal(as_numpy(tensor), np.asarray(array), strict=True)


@pytest.mark.parametrize("requires_grad", [False, True])
@pytest.mark.parametrize("dtype", FLOAT_TYPES, ids=str)
@pytest.mark.parametrize("name", CALLS)
def test_every_function_gives_what_it_gives_for_numpy(name, dtype, requires_grad):
    function, shapes = CALLS[name]
    tensors = [t.to(dtype).requires_grad_(requires_grad) for t in normal(*shapes)]
    results, expected = function(*tensors), function(*map(as_numpy, tensors))
    for result, array in zip(results, expected, strict=True):
        if name.startswith("linear "):  # PyTorch's products round to the type, unlike ours.
            tolerance = torch.finfo(dtype).eps * (4 if dtype.itemsize == 2 else 64)
            found, wanted = as_numpy(result), np.asarray(array)
            assert (found.dtype, found.shape) == (wanted.dtype, wanted.shape)
            found, wanted = found.astype(float), wanted.astype(float)
            assert abs(found - wanted).max() <= tolerance * abs(wanted).max()
        else:
            assert_same_bits(result, array)
        assert result.requires_grad == requires_grad
        result.mul_(2)  # Autograd forbids this where a result is a view.


@pytest.mark.parametrize(
    "view",
    [
        lambda x: x.permute(2, 0, 1, 3),
        lambda x: x.contiguous(memory_format=torch.channels_last),
        lambda x: x[1:, ::2, 1],
        lambda x: x[0, 0, 0, 1],
        lambda x: x[:0],
        lambda x: x[0, 0, :1].expand(3, 5),
        lambda x: torch.complex(x, x).conj().imag,
        lambda x: torch._efficientzerotensor(x.shape),
        lambda x: (x * 9).to(torch.int16),
        lambda x: x > 0,
    ],
)
def test_layouts_and_types(view):
    x = view(normal((2, 3, 4, 5))[0])
    y = nl.elu(x)
    assert_same_bits(y, nl.elu(as_numpy(x.clone())))
    if x.ndim == 4 and x.numel():
        assert y.stride() == torch.empty_like(x).stride()


def test_nothing_is_copied():
    x = normal((300, 400))[0].T[1:]
    assert memory.array_of("f", "x", x).ctypes.data == x.data_ptr()
    for like in (np.ones((3, 4), np.float32).T, as_numpy(x.bfloat16())):
        array = memory.device_for([x]).empty_like(like, like.dtype)
        assert memory.tensor_of(array).data_ptr() == array.ctypes.data


def test_an_input_can_still_be_resized():
    (x,) = normal((3,))
    nl.gelu(x)
    assert x.resize_(1000).shape == (1000,)


def test_other_arguments_may_be_anything():
    x = normal((2, 3))[0].float()
    a = x.numpy()
    assert_same_bits(nl.gelu.backward(2, x=x), nl.gelu.backward(2, x=a))
    assert_same_bits(nl.gelu.backward(x, x=a), nl.gelu.backward(a, x=a))
    assert_same_bits(nl.gelu.backward([1, 2, 3], x=x), nl.gelu.backward([1, 2, 3], x=a))
    assert_same_bits(nl.cross_entropy(a, torch.tensor([2, 0])), nl.cross_entropy(a, [2, 0]))
    out = torch.empty(2, 3)
    assert nl.gelu(a, out=out) is out
    assert nl.gelu(x, out=a) is a
    assert_same_bits(out, a)


@pytest.mark.parametrize("name", CALLS)
def test_empty_tensors_whose_address_is_null_after_others(name):
    function, shapes = CALLS[name]
    for length in {length for shape in shapes for length in shape}:
        function(*normal(*shapes))
        tensors = normal(*([n * (n != length) for n in shape] for shape in shapes))
        try:
            expected = function(*map(as_numpy, tensors))
        except ValueError:  # Its labels or its mask no longer fit.
            with pytest.raises(ValueError, match="expected"):
                function(*tensors)
        else:
            for result, array in zip(function(*tensors), expected, strict=True):
                assert result.shape == np.shape(array)
                np.testing.assert_allclose(result, array, rtol=1e-12)


@pytest.mark.heavy
def test_an_empty_loss_leaves_the_heap_whole(python):
    code = """
import torch, nonlin as nl
for reduction in ("mean", "sum"):
    for x in (torch.ones(8, 3), torch.ones(0, 3)):
        loss, dx = nl.sigmoid_cross_entropy.value_and_grad(x, x * 0, reduction=reduction)
    print(loss.item(), *dx.shape, nl.relu(torch.ones(100_000)).sum().item())
"""
    assert python(code).splitlines() == ["nan 0 3 100000.0", "0.0 0 3 100000.0"]


class Tagged(torch.Tensor):
    pass


@pytest.mark.parametrize("name", CALLS)
def test_subclasses(name):
    function, shapes = CALLS[name]
    tensors = normal(*shapes)
    expected = function(*tensors)
    of_parameters = function(*map(torch.nn.Parameter, tensors))
    of_tagged = function(*(t.as_subclass(Tagged) for t in tensors))
    assert {type(y) for y in of_parameters} == {torch.Tensor}
    assert {type(y) for y in of_tagged} == {Tagged}
    assert all(map(torch.equal, of_parameters + of_tagged, expected * 2))


def test_out_is_filled_and_its_version_bumped():
    x, out = normal((3, 4), (4, 6))
    out, version = out.T[::2], out._version
    assert nl.softmax(x, out=out) is out
    assert torch.equal(out, nl.softmax(x))
    assert out._version > version


def test_out_with_a_negative_bit():
    x, out = normal((3,), (3,))
    out = torch.complex(out, out).conj().imag
    assert torch.equal(nl.gelu(x, out=out), nl.gelu(x))


def test_overwriting_a_saved_tensor_is_noticed():
    x = normal((3,))[0].requires_grad_()
    y = nl.gelu(x)
    with torch.no_grad():
        nl.relu(x, out=x)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        y.sum().backward()


@pytest.mark.parametrize("requires_grad", [False, True])
def test_into_adds(requires_grad):
    dy, x1, x2, weight, total = normal((5, 2), (5, 3), (5, 4), (2, 3, 4), (2, 3, 4))
    layer = dy.requires_grad_(requires_grad), x1, x2, weight
    expected, version = total + nl.bilinear.backward(*layer).weight, total._version
    assert nl.bilinear.backward(*layer, into={"weight": total}).weight is total
    torch.testing.assert_close(total, expected)
    assert total._version > version
    assert total.requires_grad == requires_grad


def inference_tensor():
    with torch.inference_mode():
        return torch.ones(4)


@pytest.mark.parametrize("requires_grad", [False, True])
@pytest.mark.parametrize(
    ("make_out", "error", "message"),
    [
        (lambda: torch.ones(4, dtype=torch.float64), TypeError, "gelu: out has dtype"),
        (lambda: torch.ones(2, 4), ValueError, "gelu: out has shape"),
        (lambda: torch.ones(1).expand(4), ValueError, "gelu: out overlaps itself"),
        (lambda: torch.ones(4, requires_grad=True), RuntimeError, "gelu: out is a leaf"),
        (lambda: torch.ones(5, requires_grad=True)[1:], RuntimeError, "gelu: out is a leaf"),
        (lambda: (torch.ones(8, requires_grad=True) * 1).chunk(2)[0], RuntimeError, "is a view"),
        (inference_tensor, RuntimeError, "gelu: out is an inference tensor"),
        (lambda: [1.0] * 4, TypeError, "gelu: out is a list"),
    ],
)
def test_a_refused_out_is_untouched(make_out, error, message, requires_grad):
    out = make_out()
    with pytest.raises(error, match=message):
        nl.gelu(torch.zeros(4, requires_grad=requires_grad), out=out)
    assert (torch.as_tensor(out) == 1).all()


def test_a_numpy_out_cannot_carry_a_gradient():
    with pytest.raises(TypeError, match="out is a ndarray, which autograd"):
        nl.gelu(torch.zeros(4, requires_grad=True), out=np.ones(4, np.float32))


def test_one_bad_into_leaves_the_others_untouched():
    dy, *layer = normal((5, 2), (5, 3), (5, 4), (2, 3, 4))
    into = {"x1": torch.ones_like(layer[0]), "x2": torch.ones(5, 4)}
    with pytest.raises(TypeError, match=r"into\['x2'\] has dtype"):
        nl.bilinear.backward(dy.requires_grad_(), *layer, into=into)
    assert (into["x1"] == 1).all()


def freed():
    x = torch.ones(1000)[1:]
    x.untyped_storage().resize_(0)
    return x


@pytest.mark.parametrize(
    ("make", "error", "message"),
    [
        (lambda: torch.eye(2).to_sparse(), TypeError, "has the layout torch.sparse_coo"),
        (lambda: torch.nested.nested_tensor([torch.ones(2)]), TypeError, "is nested"),
        (lambda: torch.ones(2, dtype=torch.cfloat).conj(), TypeError, "has dtype torch.complex64"),
        (lambda: torch.ones(2).to(torch.float8_e5m2), TypeError, "has dtype torch.float8_e5m2"),
        (lambda: torch.quantize_per_tensor(torch.ones(2), 1, 0, torch.qint8), TypeError, "qint8"),
        (lambda: torch.ones(2, device="meta"), nl.BackendError, "is on the device meta"),
        (freed, ValueError, "storage freed"),
    ],
)
def test_tensors_that_are_refused(make, error, message):
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # PyTorch has its doubts about some of these, too.
        x = make()
    with pytest.raises(error, match=f"gelu: x .*{message}"):
        nl.gelu(x)


def test_nonlins_own_tensors_are_not_mixed_in():
    ours, theirs = nl.Tensor([1.0], requires_grad=True), torch.ones(1)
    for call in (lambda x: nl.gelu.backward(x, x=ours), ours.__add__, ours.assign):
        with pytest.raises(TypeError, match=r"is a nonlin\.Tensor, beside a torch\.Tensor"):
            call(theirs)


@pytest.mark.heavy
def test_bfloat16_without_ml_dtypes(python):
    code = """
import sys
sys.modules["ml_dtypes"] = None
import nonlin as nl, torch
assert nl.relu(torch.ones(2).half()).dtype is torch.float16
assert "nonlin.torch" not in sys.modules
nl.relu(torch.ones(2).bfloat16())
"""
    assert "relu: bfloat16 needs the package ml_dtypes" in python(code, check=False)


@pytest.mark.heavy
@pytest.mark.parametrize("first", ["nonlin", "torch"])
@linux_only
def test_both_libraries_share_one_pool_of_threads(python, first):
    code = f"""
import os, {first}, nonlin as nl, torch
x = torch.ones(1 << 21)
x.sin()
before = set(os.listdir("/proc/self/task"))
for _ in range(3):
    nl.gelu(x).sin()
runtimes = {{line.split()[-1] for line in open("/proc/self/maps") if "libgomp" in line}}
print(len(runtimes), before == set(os.listdir("/proc/self/task")))
"""
    assert python(code, OMP_NUM_THREADS="2") == "1 True"


class TorchMemory(Host):
    """The host, with results in PyTorch's memory, as they are on a GPU."""

    empty_like = Device.empty_like

    def allocate(self, size):
        return gpus.allocate(torch.device("cpu"), size)


@pytest.mark.parametrize("dtype", FLOAT_TYPES, ids=str)
@pytest.mark.parametrize("shape", [(2, 3, 4), (), (0,)])
def test_a_result_in_torchs_own_memory(shape, dtype):
    x = normal(shape)[0].to(dtype).movedim(0, -1)
    result = TorchMemory().copy(memory.array_of("f", "x", x))
    tensor = memory.tensor_of(result)
    assert (tensor.stride(), tensor.data_ptr()) == (x.stride(), result.owner.data_ptr())
    assert torch.equal(tensor, x)
    assert not tensor._is_view()


@pytest.mark.heavy
@pytest.mark.parametrize(("ours", "theirs"), [(2, 4), (4, 2)])
@linux_only
def test_different_thread_counts_do_not_restart_the_workers(python, ours, theirs):
    code = f"""
import os, torch, nonlin as nl
torch.set_num_threads({theirs})
nl.set_num_threads({ours})
x, seen = torch.ones(1 << 20), []
for _ in range(10):
    for function in (torch.tanh, nl.tanh):
        function(x)
        seen.append(set(os.listdir("/proc/self/task")))
print(all(threads == seen[0] for threads in seen))
"""
    assert python(code) == "True"


@linux_only
def test_a_single_thread_of_pytorch_limits_calls_on_its_tensors_alone(python):
    code = """
import os, numpy as np, torch, nonlin as nl, nonlin.torch as nt
torch.set_num_threads(1)
count = lambda: len(os.listdir("/proc/self/task"))
x = torch.ones(1024, 1024, requires_grad=True)
torch.sin(x).sum().backward()
before = count()
for call in nt.gelu, nl.gelu, nl.softmax:
    call(x).backward(torch.ones_like(x))
try:
    nl.softmax(x.detach(), out=torch.ones(3))
except ValueError:
    print(count() - before)
nl.gelu(np.ones(1 << 20))
print(count() - before)
"""
    assert python(code, NONLIN_NUM_THREADS="3") == "0\n2"
