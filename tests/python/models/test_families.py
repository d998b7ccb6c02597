"""After `optimize`, each family of models computes what it did before."""

import copy

import nonlin.torch as nt
import pytest
import torch
from nonlin._interop.torch.private import cpu_multiplies
from small_models import (
    FAMILIES,
    LABELS,
    TOKENS,
    assert_agree,
    assert_fused,
    pair,
    said,
    small_model,
    step,
)

pytestmark = pytest.mark.heavy
every_family = pytest.mark.parametrize("family", FAMILIES)


@every_family
def test_the_loss_the_logits_and_every_gradient(family):
    ours, theirs = pair(family)
    assert_fused(ours, step(theirs))
    assert {*FAMILIES[family][2].split(), "logits"} <= said(ours)

    def logits(model):
        torch.manual_seed(1)
        return {"logits": model(TOKENS, labels=LABELS).logits}

    assert_agree(logits(ours), logits(theirs))
    assert_agree(step(ours, reads_logits=True), step(theirs, reads_logits=True))
    with torch.inference_mode():
        assert_agree(logits(ours.eval()), logits(theirs.eval()))


@every_family
@pytest.mark.parametrize("how", ["weights", "autocast"])
def test_bfloat16_gives_the_same_types_and_is_no_further_from_float32(family, how):
    def run(model):
        types = []
        for module in filter(lambda m: "norm" in type(m).__name__.lower(), model.modules()):
            module.register_forward_hook(lambda _, __, y: types.append(y.dtype))
        with torch.autocast("cpu", enabled=how == "autocast"):
            types.append(model(TOKENS[:3], labels=LABELS[:3]).logits.dtype)
            results = step(model, rows=3)
        return results, types + [result.dtype for result in results.values()]

    models = [model.bfloat16() if how == "weights" else model for model in pair(family)]
    exact = step(copy.deepcopy(models[1]).float(), rows=3)
    (ours, our_types), (theirs, their_types) = map(run, models)
    assert ("float32" in said(models[0])) == (not cpu_multiplies(torch.bfloat16))
    assert our_types == their_types
    errors = [
        sum((each[n] - exact[n]).square().sum() for n in exact) ** 0.5 for each in (ours, theirs)
    ]
    assert errors[0] < 2 * errors[1]


@every_family
def test_unswap_undoes_it(family):
    model = small_model(family)

    def state():
        return [(type(m), set(vars(m))) for m in model.modules()], list(model.state_dict())

    before, random_state = state(), torch.get_rng_state()
    report = nt.optimize(model)
    assert torch.equal(torch.get_rng_state(), random_state)
    assert all(isinstance(m, kind) for m, (kind, _) in zip(model.modules(), before[0], strict=True))
    assert state()[1] == before[1]
    leaves = [m for m in model.modules() if not list(m.children())]
    assert {type(m) for m in leaves} <= {kind for kind, _ in before[0]}
    assert nt.optimize(model) is report
    changed = sum(now != then for now, then in zip(state()[0], before[0], strict=True))
    assert nt.unswap(model) == changed > 0
    assert state() == before
