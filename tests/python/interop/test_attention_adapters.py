"""Attention under autograd, on a GPU, and on other libraries' arrays."""

import os
import weakref

import gpu
import nonlin as nl
import nonlin.torch  # It tells the compiler of our functions.
import numpy as np
import pytest
import torch
from arrays import assert_close, assert_same_bits, every_type, normal, spread
from nonlin._ops.attention import composed
from plain_attention import plain, share_of_allowed
from planning import OFTEN, often, python_frames, the_long_way
from torch.utils.checkpoint import checkpoint

SHAPES = (2, 4, 5, 3), (2, 2, 19, 3), (2, 2, 19, 2)
SCORES = (2, 4, 5, 19)


def booleans(shape, seed=0):
    return np.random.default_rng(seed).random(shape) < 0.7


def arrays(shapes=SHAPES, dtype=np.float64):
    return [normal(shape, dtype, seed) for seed, shape in enumerate(shapes)]


def leaves(shapes=SHAPES):
    return [torch.tensor(array, requires_grad=True) for array in arrays(shapes)]


@pytest.mark.parametrize(
    ("shape", "bits"),
    [(SCORES, (2, 4, 5, 3)), ((4, 1, 19), (1, 4, 1, 3)), ((5, 1), None), ((), None)],
)
def test_autograd_keeps_a_bit_for_each_of_keep(shape, bits):
    given = leaves()
    for seed in range(OFTEN):
        keep = torch.tensor(booleans(shape, seed)).expand(SCORES)
        expected = nl.attention.backward(1.0, *arrays(), dropout=0.3, keep=keep.numpy())
        y = nl.attention(*given, dropout=0.3, keep=keep)
        saved = y.grad_fn.saved_tensors[3:]
        wanted = (torch.uint8, bits) if bits else (torch.bool, SCORES)
        assert [(each.dtype, each.shape) for each in saved] == [wanted]
        for _ in range(2):
            found = torch.autograd.grad(y, given, torch.ones_like(y), retain_graph=True)
            for got, right in zip(found, expected, strict=False):
                assert_same_bits(got.numpy(), right)


@pytest.mark.parametrize("kind", [np.asarray, nl.Tensor])
def test_the_tape_keeps_a_bit_for_each_of_keep(kind):
    given = [nl.Tensor(array, requires_grad=True) for array in arrays()]

    def step(keep):
        y = nl.attention(*given, dropout=0.3, keep=keep)
        assert sorted(y._node.saved) == ["k", "q", "v"]
        assert [bits.nbytes for bits in y._node.residuals.values()] == [2 * 4 * 5 * 3]
        return *nl.grad(y, given, 1.0), *nl.grad(y, given, 1.0)

    for call in (step, nl.capture(step)):
        for seed in range(OFTEN):
            keep = booleans(SCORES, seed)
            expected = nl.attention.backward(1.0, *arrays(), dropout=0.3, keep=keep)
            for got, right in zip(call(kind(keep)), expected[:3] * 2, strict=True):
                assert_same_bits(np.asarray(got), right)


def test_the_bits_serve_second_order_and_batches_of_gradients():
    given, keep = leaves([(2, 2, 2), (1, 9, 2), (1, 9, 1)]), torch.tensor(booleans((2, 2, 9)))

    def call(*tensors):
        return nl.attention(*tensors, dropout=0.3, keep=keep)

    assert torch.autograd.gradcheck(call, given, check_batched_grad=True, fast_mode=True)
    assert torch.autograd.gradgradcheck(call, given, check_batched_grad=True, fast_mode=True)
    own = keep.clone()
    y, reference = nl.attention(*given, dropout=0.3, keep=own), weakref.ref(own)
    del own
    assert y.grad_fn
    assert reference() is None


def everything(dy, *given, **options):
    gradients = nl.attention.backward(dy, *given, **options)._asdict()
    found = {"y": nl.attention(*given, **options), **gradients}
    return {name: array for name, array in found.items() if array is not None}


def every_option(dtype=np.float64):
    bias = normal((4, 1, 19), dtype, 7)
    bias[bias < -2] = -np.inf
    masks = {"where": booleans((2, 1, 5, 19), 1), "keep": booleans(SCORES)}
    return {"causal": True, "bias": bias, "softcap": 3, "dropout": 0.3, "scale": -0.4, **masks}


@pytest.fixture
def on_gpu():
    with gpu.numpy_calls_on("cuda"):
        yield


@pytest.mark.gpu
@every_type
def test_a_gpu_is_accurate(on_gpu, dtype):
    given = arrays([(2, 4, 5, 2), *SHAPES], dtype)
    for options in ({}, every_option(dtype)):
        shares = share_of_allowed(everything(*given, **options), *given, **options)
        assert max(shares.values()) <= 1, shares


@pytest.mark.gpu
@pytest.mark.parametrize("size", [1, 40, 100, 1 << 24])
@pytest.mark.parametrize(
    ("shapes", "scores"),
    [
        ([(2, 4, 2, 2), (2, 3, 2), (2, 1, 3, 1)], (4, 1, 3)),
        ([(5, 2), (2, 1, 3, 2), (3, 3)], (5, 3)),
        ([(2, 3, 0), (2, 6, 0), (1, 6, 1)], (6,)),
    ],
)
def test_a_gpu_in_chunks(on_gpu, monkeypatch, size, shapes, scores):
    monkeypatch.setattr(composed, "CHUNK_SIZE", size)
    given = [np.float64(0.5), *map(spread, arrays(shapes))]
    masks = {"bias": normal(scores, np.float64), "where": booleans(scores[-1:], 1)}
    for options in ({"causal": True}, masks | {"keep": booleans(scores), "dropout": 0.5}):
        found, expected = everything(*given, **options), plain(np.longdouble, *given, **options)
        for name, got in found.items():
            np.testing.assert_allclose(got, np.float64(expected[name]), 0, 1e-13, err_msg=name)


@pytest.mark.gpu
@pytest.mark.parametrize("mask", ["where", "bias"])
def test_on_a_gpu_what_takes_no_part_may_hold_anything(on_gpu, mask):
    dy, q, k, v = arrays([(2, 4, 2), (2, 4, 3), (1, 3, 3), (1, 3, 2)])
    seen = np.array([[1, 1, 1], [1, 0, 1], [0, 0, 0], [1, 0, 1]], bool)
    options = {"causal": True, "softcap": 5.0}
    options[mask] = seen if mask == "where" else np.where(seen, 0.5, -np.inf)
    expected = everything(dy, q, k, v, **options)
    q[:, 0], q[:, 2], dy[:, 0], dy[:, 2], k[:, 1], v[:, 1] = [np.nan, np.inf] * 3
    found = everything(dy, q, k, v, **options)
    for name, got in found.items():
        np.testing.assert_array_equal(got, expected[name])
    assert not any(found[name][:, ::2].any() for name in "yq")
    assert not any(found[name][:, 1].any() for name in "kv")


@pytest.mark.gpu
def test_extreme_scores_on_a_gpu(on_gpu):
    q, v = np.full((2, 64), 300, np.float16), np.float16([[1], [4]])
    assert nl.attention(q, q, v).tolist() == [[2.5], [2.5]]
    given = arrays([(4, 2), (4, 3), (2, 3), (2, 2)], np.float32)
    bias = np.zeros((4, 2), np.float32)
    bias[0], bias[1, 0] = np.finfo(np.float32).min, np.finfo(np.float32).max
    for name, got in everything(*given, bias=bias).items():
        np.testing.assert_allclose(got, plain(np.float32, *given, bias=bias)[name], 0, 1e-5)
    bias[2, 0] = np.nan
    assert np.isnan(nl.attention(*given[1:], bias=bias)[:, 0]).tolist() == [0, 0, 1, 0]


@pytest.mark.gpu
def test_cudnn_refuses_before_it_writes():
    gpu.require("cudnn")
    x, out = (nl.Tensor(np.ones((2, 2)), device="cuda") for _ in range(2))
    with nl.use_backend("cudnn"), pytest.raises(nl.BackendError, match='use the "cuda" backend'):
        nl.attention.backward(x, x, x, x, bias=x.sum(), out={"q": out})
    assert out.numpy().tolist() == [[1, 1], [1, 1]]


def test_a_replay_reads_new_masks(device, monkeypatch):
    monkeypatch.setattr(composed, "CHUNK_SIZE", 20)
    shapes, options = [(2, 3, 2), (1, 4, 2), (1, 4, 2), (4,)], {"causal": True, "softcap": 2}
    given = [nl.Tensor(array, device=device, requires_grad=True) for array in arrays(shapes)]

    @nl.capture
    def step(where, keep):
        y = nl.attention(*given[:3], bias=given[3], where=where, keep=keep, dropout=0.5, **options)
        return y, *nl.grad(y, given, 1.0)

    for seed in range(2):
        where, keep = booleans((3, 4), seed), booleans((2, 3, 4), seed)
        *inputs, bias = arrays(shapes)
        masks = {"bias": bias, "where": where, "keep": keep, "dropout": 0.5}
        expected = plain(np.float64, 1.0, *inputs, **masks, **options)
        found = step(*(nl.Tensor(mask, device=device) for mask in (where, keep)))
        for got, right in zip(found, expected.values(), strict=True):
            np.testing.assert_allclose(got.numpy(), right, 0, 1e-13)


def test_out_may_be_any_argument(device):
    expected = everything(*arrays([(2, 3, 3)] * 4), causal=True)
    for place, name in enumerate("qkv", 1):
        given = [nl.Tensor(array, device=device) for array in arrays([(2, 3, 3)] * 4)]
        assert nl.attention(*given[1:], causal=True, out=given[place]) is given[place]
        assert_close(given[place].numpy(), expected["y"], np.float64, scale=8)
        given = [nl.Tensor(array, device=device) for array in arrays([(2, 3, 3)] * 4)]
        nl.attention.backward(*given, causal=True, out={name: given[place - 1]})
        assert_close(given[place - 1].numpy(), expected[name], np.float64, scale=64)


def test_a_repeated_call_is_planned():
    given, options = arrays([(2, 4, 5, 2), *SHAPES]), every_option()
    expected, out = everything(*given, **options), np.empty((2, 4, 5, 2))
    for _ in range(OFTEN):
        nl.attention(*given[1:], **options, out=out)
        for name, got in everything(*given, **options).items():
            assert_same_bits(got, expected[name])
    assert python_frames(lambda: nl.attention(*given[1:], **options, out=out)) < 5
    assert python_frames(lambda: nl.attention.backward(*given, **options)) < 5
    assert_same_bits(out, expected["y"])


def test_subnormal_results_are_flushed(device):
    q, tiny = np.zeros((2, 1), np.float32), np.full((2, 1), 2.0**-140, np.float32)
    q, v, dy = (nl.Tensor(array, device=device, requires_grad=True) for array in (q, tiny, tiny))
    for flushes in (False, True):
        with nl.flush_subnormals(flushes):
            y = nl.attention(q, q, v)
        for result in (y, *nl.grad(y, [v], dy)):
            assert_same_bits(result.numpy(), tiny * (not flushes))


@pytest.mark.parametrize(
    ("key_heads", "causal", "blocks"),
    [(4, False, (2, 2, 2, 1)), (1, True, (2, 2, 1, 1)), (2, False, (2, 1, 2, 1))],
)
def test_dask_keeps_the_chunks_of_batches_heads_and_queries(key_heads, causal, blocks):
    da = pytest.importorskip("dask.array")
    given = arrays([(2, 4, 5, 2), SHAPES[0], (key_heads, 19, 3), (2, key_heads, 19, 2)])
    options = every_option() | {"causal": causal}
    lazy = [da.from_array(array, (1, 2, 3, 2)[-array.ndim :]) for array in given]
    found = everything(*lazy, **options | {"bias": da.from_array(options["bias"], 2)})
    assert found["y"].numblocks == blocks
    computed = da.compute(found, scheduler="sync")[0]
    for name, expected in plain(np.longdouble, *given, **options).items():
        assert found[name].shape == expected.shape
        np.testing.assert_allclose(computed[name], np.float64(expected), 0, 1e-13)


def test_labels_follow_the_axes():
    xr, pd = pytest.importorskip("xarray"), pytest.importorskip("pandas")
    q = xr.DataArray(normal((2, 2, 3)), {"head": [0, 1], "query": [5, 6], "feature": list("abc")})
    k = q.rename(query="key")[:1]
    v = k.rename(feature="value")[..., :2]
    y, gradients = nl.attention(q, k, v), nl.attention.backward(1.0, q, k, v)
    assert y.dims == ("head", "query", "value")
    assert [y[dim].values.tolist() for dim in y.dims] == [[0, 1], [5, 6], ["a", "b"]]
    for gradient, argument in zip(gradients, (q, k, v), strict=False):
        assert gradient.coords.equals(argument.coords)
    assert nl.attention(q, q, q).coords.equals(q.coords)
    with pytest.raises(ValueError, match="axis 1 of v has the name 'query'; expected 'key'"):
        nl.attention(q, k, q)

    frame = pd.DataFrame(normal((2, 3)), [5, 6], list("abc"))
    y = nl.attention(frame[:1], frame, frame[["b"]])
    assert (y.index.tolist(), y.columns.tolist()) == ([5], ["b"])
    with pytest.raises(ValueError, match="axis 0 of v has the label 6 at position 0"):
        nl.attention(frame, frame, frame[::-1])


def test_second_order_leaves_out_what_takes_no_part():
    where = torch.tensor([[False] * 3, [True, False, True]])

    def second_order(rubbish):
        given = leaves([(2, 2), (3, 2), (3, 2)])
        for tensor, row in zip(given, (0, 1, 1), strict=True):
            tensor.data[row] = rubbish
        y = nl.attention(*given, where=where, softcap=2)
        first = torch.autograd.grad(y.square().sum(), given, create_graph=True)
        return torch.autograd.grad(sum(each.square().sum() for each in first), given)

    torch.testing.assert_close(second_order(np.nan), second_order(0), rtol=0, atol=0)


@pytest.mark.parametrize("reentrant", [False, True])
def test_a_checkpoint_packs_the_bits_again(reentrant):
    def call(*tensors):
        return nl.attention(*tensors, dropout=0.3, keep=torch.tensor(booleans(SCORES)))

    given = leaves()
    checkpoint(call, *given, use_reentrant=reentrant).sum().backward()
    for tensor, right in zip(given, torch.autograd.grad(call(*given).sum(), given), strict=True):
        assert torch.equal(tensor.grad, right)


def test_a_repeated_step_under_autograd_is_planned():
    given, options = leaves(), every_option()
    options |= {name: torch.tensor(options[name]) for name in ("bias", "where", "keep")}
    wanted = *given, options["bias"].requires_grad_()

    def step():
        y = nl.attention(*given, **options)
        return torch.autograd.grad(y, wanted, y.detach())

    torch.testing.assert_close(often(step), the_long_way(step), rtol=0, atol=0)
    assert python_frames(step, os.path.dirname(nl.__file__)) <= 60


def test_autocast_changes_nothing():
    given = [tensor.detach().float().requires_grad_() for tensor in leaves()]

    def derivatives():
        y = nl.attention(*given)
        (dq,) = torch.autograd.grad(y.square().sum(), given[0], create_graph=True)
        return y, dq, *torch.autograd.grad(dq.square().sum(), given)

    expected = derivatives()
    with torch.autocast("cpu"):
        torch.testing.assert_close(derivatives(), expected, rtol=0, atol=0)


class Block(torch.nn.Module):
    def forward(self, q, k, v, bias, keep):
        heads = (each.transpose(1, 2) for each in (q, k, v))
        return nl.attention(*heads, causal=True, bias=bias, keep=keep, dropout=0.5) * 2


def block_inputs(batch, queries, keys):
    shapes = (batch, queries, 4, 3), (batch, keys, 2, 3), (batch, keys, 2, 3), (4, 1, keys)
    return *leaves(shapes), torch.tensor(booleans((batch, 1, queries, keys)))


def assert_trains_alike(program, inputs):
    ours, theirs = (
        (y := call(*inputs), *torch.autograd.grad(y.square().sum(), inputs[:4]))
        for call in (program, Block())
    )
    torch.testing.assert_close(ours, theirs)


@pytest.mark.heavy
def test_one_compiled_or_exported_graph_serves_all_lengths():
    compiled = torch.compile(Block(), backend="aot_eager", dynamic=True, fullgraph=True)
    assert_trains_alike(compiled, block_inputs(5, 6, 9))
    with torch._dynamo.config.patch(error_on_recompile=True):
        assert_trains_alike(compiled, block_inputs(3, 11, 7))

    batch, queries, keys = torch.export.dims("batch", "queries", "keys")
    of_keys = {0: batch, 1: keys}
    axes = {0: batch, 1: queries}, of_keys, of_keys, {2: keys}, {0: batch, 2: queries, 3: keys}
    program = torch.export.export(Block(), block_inputs(5, 6, 9), dynamic_shapes=axes)
    assert_trains_alike(program.module(), block_inputs(3, 7, 7))
