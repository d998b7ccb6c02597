"""After `optimize`, each family of models computes what it did before."""

import copy

import nonlin.torch as nt
import pytest
import torch
from small_models import (
    FAMILIES,
    LABELS,
    TOKENS,
    assert_agree,
    assert_fused,
    pair,
    small_model,
    step,
)

pytestmark = pytest.mark.heavy
every_family = pytest.mark.parametrize("family", FAMILIES)


@every_family
def test_the_loss_the_logits_and_every_gradient(family):
    theirs = small_model(family)
    report = nt.optimize(ours := copy.deepcopy(theirs))
    wanted = FAMILIES[family][2].split()
    assert set(wanted) <= set(" ".join(report.replaced.values()).split())
    if "fused" in wanted:
        assert not report.left
        assert_fused(ours, step(theirs))
    else:
        assert ["the usual way" in reason for reason in report.left.values()] == [True]
        assert_agree(step(ours), step(theirs))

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
            types.append(model(TOKENS, labels=LABELS).logits.dtype)
            results = step(model)
        return results, types + [result.dtype for result in results.values()]

    models = [model.bfloat16() if how == "weights" else model for model in pair(family)]
    exact = step(copy.deepcopy(models[1]).float())
    (ours, our_types), (theirs, their_types) = map(run, models)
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
    assert nt.optimize(model) == report
    assert nt.unswap(model) == len(report.replaced)
    assert state() == before
