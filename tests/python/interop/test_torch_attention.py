"""nt.scaled_dot_product_attention against PyTorch's."""

import contextlib
import itertools

import nonlin as nl
import nonlin.torch as nt
import pytest
import torch
from torch.nn import functional as F
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.attention.bias import causal_lower_right
from torch.testing import assert_close
from torch_support import leaves, needs_torch, normal, steps

pytestmark = needs_torch("2.13", "has the strides and the grouped heads that this follows")
Q, K = (2, 4, 5, 8), (2, 4, 6, 8)
LAYOUTS = {
    "rows": lambda x: x,
    "heads of a projection": lambda x: x.movedim(-2, 0).contiguous().movedim(0, -2),
    "columns": lambda x: x.mT.contiguous().mT,
}


def outcome(library, tensors, *args, **options):
    """Under a backend's name nothing falls back, so nonlin's kernel has run."""
    torch.manual_seed(0)
    with nl.use_backend("cpu"):
        y = library.scaled_dot_product_attention(*tensors, *args, **options)
    gradients = torch.autograd.grad(y, tensors, normal(y.shape)[0].to(y.dtype))
    return y, steps(y), gradients, torch.get_rng_state()


def agree(*args, **options):
    assert_close(outcome(nt, *args, **options), outcome(F, *args, **options))


@pytest.mark.parametrize(
    ("shapes", "is_grouped"),
    [
        ([Q, K, K], False),
        ([Q, (2, 2, 6, 8), (2, 2, 6, 8)], True),
        ([Q, (2, 1, 6, 8), (2, 1, 6, 8)], False),
        ([Q, K, (2, 1, 6, 8)], False),
        ([(2, 1, 5, 8), K, K], False),
        ([Q, K, (2, 4, 6, 3)], False),
        ([Q, (1, 4, 6, 8), (1, 4, 6, 8)], False),
        ([(5, 8), (6, 8), (6, 8)], False),
        ([(5, 8), K, K[1:]], False),
        ([Q[1:], (6, 8), K], False),
        ([(3, *Q), K, (3, 1, *K[1:])], False),
    ],
)
def test_values_strides_and_random_numbers(shapes, is_grouped):
    (numbers,) = normal((5, 6))
    masks = [{}, {"is_causal": True}, {"attn_mask": numbers > 0.5}, {"attn_mask": numbers}]
    for layout, mask, p in itertools.product(LAYOUTS.values(), masks, (0, 0.3, 1)):
        agree(list(map(layout, leaves(*shapes))), dropout_p=p, enable_gqa=is_grouped, **mask)


def test_one_causal_query_sees_the_first_key():
    q, k, v = normal((1, 4), (5, 4), (5, 3))
    assert_close(nt.scaled_dot_product_attention(q, k, v, is_causal=True), v[:1])


def test_a_repeated_call_draws_anew_and_follows_the_choice_of_a_kernel():
    tensors = [LAYOUTS["heads of a projection"](x) for x in leaves(Q, K, K)]
    for p in (0, 0.5):
        for call in range(20):
            found = []
            for library in (nt, F):
                torch.manual_seed(call)
                with sdpa_kernel(SDPBackend.MATH) if call == 19 else contextlib.nullcontext():
                    y = library.scaled_dot_product_attention(*tensors, dropout_p=p)
                found.append((y, y.stride(), torch.autograd.grad(y.square().sum(), tensors)))
            assert_close(*found)


def test_16_bits_take_a_float32_mask_and_the_same_dropout():
    tensors = [x.bfloat16() for x in leaves(Q, K, K)] + [leaves((5, 6))[0].float()]
    agree(tensors, 0.5)


def test_a_row_of_the_lowest_number_weighs_all_keys_alike():
    """PyTorch's flash kernel gets its gradient wrong, so this mask has three axes."""
    mask = torch.zeros(1, 5, 6, dtype=torch.float64)
    mask[0, 0] = mask[0, :, 1] = torch.finfo(mask.dtype).min
    agree(leaves(Q, K, K), mask)


@pytest.mark.parametrize(
    ("shapes", "options"),
    [
        ([Q, K, (2, 2, 6, 8)], {"enable_gqa": True, "dropout_p": 0.5}),
        ([(2, 1, 5, 8), (2, 1, 6, 8), K], {"dropout_p": 0.5}),
        ([Q, K, K], {"attn_mask": causal_lower_right(5, 6)}),
    ],
)
def test_what_only_pytorch_takes_draws_its_numbers_once(shapes, options):
    def run(library):
        torch.manual_seed(0)
        return library.scaled_dot_product_attention(*normal(*shapes), **options), torch.rand(1)

    assert_close(run(nt), run(F), rtol=0, atol=0)


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"key": torch.ones(2, 2, 6, 8)}, ValueError, "expected enable_gqa=True"),
        ({"key": torch.ones(2, 4, 6, 7)}, ValueError, "as many features"),
        ({"key": torch.ones(3, 4, 6, 8), "dropout_p": 0.5}, ValueError, "broadcast together"),
        ({"value": torch.ones(K).double()}, TypeError, "value has dtype torch.float64"),
        ({"attn_mask": torch.ones(5, 6).long()}, TypeError, "attn_mask has dtype torch.int64"),
        ({"attn_mask": torch.ones(6)}, ValueError, "attn_mask has 1 axes"),
        ({"attn_mask": torch.ones(1, 5, 6), "is_causal": True}, ValueError, "expected one"),
        ({"dropout_p": 1.5}, ValueError, "dropout_p is 1.5"),
    ],
)
def test_misuse(options, error, message):
    tensors = {"query": torch.ones(Q), "key": torch.ones(K), "value": torch.ones(K)}
    with pytest.raises(error, match=message):
        nt.scaled_dot_product_attention(**tensors | options)


@pytest.mark.parametrize("randomness", ["same", "different"])
def test_dropout_under_vmap(randomness):
    def run(library):
        def attend(k):
            return library.scaled_dot_product_attention(*normal(Q[1:]), k, k, dropout_p=0.5)

        torch.manual_seed(0)
        return torch.vmap(attend, randomness=randomness)(*normal(K))

    assert_close(run(nt), run(F))


@pytest.mark.heavy
@pytest.mark.parametrize("p", [0, 0.5])
def test_compiled(p):
    def attend(q, k, v):
        return nt.scaled_dot_product_attention(q, k, v, None, p, True)

    found = []
    for function in (attend, torch.compile(attend, backend="aot_eager", fullgraph=True)):
        for tokens in (5, 7):
            tensors = leaves((2, 4, tokens, 8), K, K)
            torch.manual_seed(0)
            y = function(*tensors)
            found.append((y, torch.autograd.grad(y.square().sum(), tensors)))
    assert_close(found[:2], found[2:], rtol=0, atol=0)
