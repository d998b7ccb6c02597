"""An optimized model in the tools that people train, save and export it with."""

import copy
import io
import os
import subprocess
import sys
from pathlib import Path
from unittest import mock

import nonlin.torch as nt
import pytest
import torch
from small_models import (
    LABELS,
    TOKENS,
    assert_agree,
    assert_fused,
    counting_losses,
    counting_reads,
    pair,
    small_model,
    step,
    transformers,
)
from torch import nn
from torch.testing import assert_close
from torch.utils._python_dispatch import TorchDispatchMode

pytestmark = pytest.mark.heavy
ROOT = Path(__file__).parents[3]


@pytest.mark.parametrize("family", ["llama", "gpt2", "t5"])
def test_generate(family):
    found, expected = (
        m.eval().generate(TOKENS, max_new_tokens=6, pad_token_id=0) for m in pair(family)
    )
    assert_close(found, expected)


def test_saving_and_copying(tmp_path):
    ours, theirs = pair()
    expected = step(theirs)
    torch.save(ours, file := io.BytesIO())
    file.seek(0)
    for model in (torch.load(file, weights_only=False), copy.deepcopy(ours)):
        assert model.lm_head.weight is model.model.embed_tokens.weight
        assert (
            model.model.layers[0].mlp._nonlin_replacement.skipped["act_fn"]
            is model.model.layers[0].mlp.act_fn
        )
        assert_fused(model, expected)
        nt.unswap(model)
        assert list(map(type, model.modules())) == list(map(type, theirs.modules()))
    assert not any(p.grad is not None for p in ours.parameters())
    ours.save_pretrained(tmp_path)
    assert_agree(step(transformers.AutoModelForCausalLM.from_pretrained(tmp_path)), expected)


@pytest.mark.filterwarnings("ignore::FutureWarning")
@pytest.mark.parametrize("reentrant", [False, True])
def test_gradient_checkpointing(reentrant):
    ours, theirs = pair()
    ours.gradient_checkpointing_enable({"use_reentrant": reentrant})
    assert_fused(ours, step(theirs))


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("is_before", [True, False], ids=["before", "after"])
@pytest.mark.parametrize("on_head", [False, True], ids=["layers", "head"])
def test_lora(is_before, on_head):
    import peft

    def adapted(model):
        torch.manual_seed(2)
        targets = ["q_proj", "gate_proj", "up_proj", "down_proj"] + ["lm_head"] * on_head
        options = {"init_lora_weights": False, "lora_dropout": 0.1, "task_type": "CAUSAL_LM"}
        return peft.get_peft_model(model, peft.LoraConfig(r=2, target_modules=targets, **options))

    ours, theirs = adapted(small_model()) if is_before else small_model(), adapted(small_model())
    assert sum("gated" in kind for kind in nt.optimize(ours).replaced.values()) == 2
    ours = ours if is_before else adapted(ours)
    if on_head:
        assert_agree(step(ours), step(theirs))
    else:
        assert_fused(ours, step(theirs))


def test_a_frozen_output_layer_costs_no_gradient():
    from nonlin._ops.losses.chunked_loss import ChunkedLoss

    model, run = pair("mistral")[0], ChunkedLoss.run
    model.lm_head.requires_grad_(False)
    with mock.patch.object(ChunkedLoss, "run", autospec=True, side_effect=run) as runs:
        step(model)
    assert [list(call.args[3]) for call in runs.call_args_list] == [["x"]]


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("bf16", [False, True])
def test_trainer(bf16, tmp_path):
    rows = [{"input_ids": TOKENS[i % 2].roll(i), "labels": LABELS[i % 2].roll(i)} for i in range(8)]

    def train(model):
        arguments = transformers.TrainingArguments(
            tmp_path, per_device_train_batch_size=2, gradient_accumulation_steps=2, max_steps=4,
            learning_rate=1e-3, weight_decay=0.1, use_cpu=True, bf16=bf16, report_to=[],
            save_strategy="no", disable_tqdm=True,
        )  # fmt: skip
        trainer = transformers.Trainer(
            model, arguments, train_dataset=rows,
            compute_metrics=lambda result: {"spread": result.predictions.std()},
        )  # fmt: skip
        loss, metrics = trainer.train().training_loss, trainer.evaluate(rows)
        return loss, metrics["eval_loss"], metrics["eval_spread"]

    ours, theirs = pair()
    with counting_reads() as reads, counting_losses() as losses:
        assert train(ours) == pytest.approx(train(theirs), rel=1e-2 if bf16 else 1e-5)
    assert (reads.call_count, losses.call_count) == (0, 8)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("family", ["llama", "gemma2"])
def test_torch_compile(family):
    ours, theirs = pair(family)
    torch.compiler.reset()
    ours.compile(backend="aot_eager")
    assert_fused(ours, step(theirs))
    assert_agree(step(ours, reads_logits=True), step(theirs, reads_logits=True))
    assert type(ours(TOKENS).logits) is torch.Tensor


@pytest.mark.filterwarnings("ignore")
def test_a_whole_graph_and_an_export_have_the_models_own_code():
    ours, theirs = pair(use_cache=False)
    torch.compiler.reset()
    program = torch.export.export(ours, (TOKENS,), {"labels": LABELS})
    assert "nonlin" not in program.graph_module.code
    ours.compile(backend="aot_eager", fullgraph=True)
    assert_agree(step(ours), step(theirs))


def test_a_dispatch_mode_changes_nothing():
    class Onlooker(TorchDispatchMode):
        def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
            return operator(*args, **kwargs or {})

    ours, theirs = pair()
    expected = step(theirs)
    with Onlooker():
        assert_fused(ours, expected)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    "use",
    [
        lambda model, x: torch.jit.script(model)(x),
        lambda model, x: torch.jit.trace(model, -x)(x),
        lambda model, x: torch.fx.symbolic_trace(model)(x),
        lambda model, x: torch.func.hessian(lambda x: model(x).square().sum())(x),
        lambda model, x: model.to("meta")(x.to("meta")).shape,
        lambda model, x: model.double()(x.double()),
        lambda model, x: model[0](x.transpose(0, 1)).stride(),
    ],
    ids=["script", "trace", "fx", "hessian", "meta", "float64", "strides"],
)
def test_other_uses(use):
    layer = small_model().model.layers[0]
    theirs = nn.Sequential(layer.input_layernorm, layer.mlp, nn.LayerNorm(32), nn.GELU())
    ours = copy.deepcopy(theirs)
    assert len(nt.optimize(ours).replaced) == 5
    x = torch.randn(2, 3, 32)
    assert_close(use(ours, x), use(theirs, x), rtol=1e-4, atol=1e-4)


def test_two_processes_with_ddp_and_fully_shard(tmp_path):
    script = Path(__file__).with_name("two_processes.py")
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path), "GLOO_SOCKET_IFNAME": "lo"}
    workers = [
        subprocess.Popen([sys.executable, script, str(rank), tmp_path / "store"], env=environment)
        for rank in range(2)
    ]
    try:
        assert [worker.wait(200) for worker in workers] == [0, 0]
    finally:
        for worker in workers:
            worker.kill()


def test_the_example_gives_the_same_loss_curve(tmp_path):
    import tokenizers

    small_model().save_pretrained(tmp_path)
    vocabulary = {"?": 0} | {
        word: i for i, word in enumerate(["the", "of", "a", "is", "and", "to", "in"], 1)
    }
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel(vocabulary, "?"))
    words.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    transformers.PreTrainedTokenizerFast(tokenizer_object=words).save_pretrained(tmp_path)
    options = ["--model", tmp_path, "--tokens", "128", "--plot", tmp_path / "plot.png"]
    done = subprocess.run(
        [sys.executable, ROOT / "examples/finetune.py", *options], capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
    assert float(done.stdout.split()[-1]) < 1e-4
    assert (tmp_path / "plot.png").stat().st_size > 10_000
