"""An optimized model in the tools that people train, save and export it with."""

import copy
import gc
import io
import os
import runpy
import subprocess
import sys
import weakref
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
    gradients,
    pair,
    report_of,
    said,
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
        assert report_of(model) is not report_of(ours)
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
    runs = []
    ours.model.layers[0].self_attn.register_forward_pre_hook(lambda *_: runs.append(None))
    assert_fused(ours, step(theirs))
    assert len(runs) == 2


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
    nt.optimize(ours)
    ours = ours if is_before else adapted(ours)
    if on_head:
        assert_agree(step(ours), step(theirs))
    else:
        assert_fused(ours, step(theirs))
    assert {"gated", "mask"} <= said(ours)


def test_a_frozen_output_layer_costs_no_gradient():
    from nonlin._ops.losses.chunked_loss import ChunkedLoss

    model, run = pair("mistral")[0], ChunkedLoss.run
    model.lm_head.requires_grad_(False)
    with mock.patch.object(ChunkedLoss, "run", autospec=True, side_effect=run) as runs:
        step(model)
    assert [list(call.args[1]) for call in runs.call_args_list] == [["x"]]


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("bf16", [False, True])
def test_trainer(bf16, tmp_path):
    batch = 3 if bf16 else len(TOKENS)
    rows = [
        {"input_ids": TOKENS[i % 64].roll(i), "labels": LABELS[i % 64]} for i in range(4 * batch)
    ]

    def train(model):
        arguments = transformers.TrainingArguments(
            tmp_path, per_device_train_batch_size=batch, per_device_eval_batch_size=batch,
            gradient_accumulation_steps=2, max_steps=4,
            learning_rate=1e-3, weight_decay=0.1, use_cpu=True, bf16=bf16, report_to=[],
            save_strategy="no", disable_tqdm=True,
        )  # fmt: skip
        trainer = transformers.Trainer(
            model, arguments, train_dataset=rows,
            compute_metrics=lambda result: {"spread": result.predictions.std()},
        )  # fmt: skip
        loss, metrics = trainer.train().training_loss, trainer.evaluate(rows[:batch])
        return loss, metrics["eval_loss"], metrics["eval_spread"]

    ours, theirs = pair()
    with counting_reads() as reads, counting_losses() as losses:
        assert train(ours) == pytest.approx(train(theirs), rel=1e-2 if bf16 else 1e-5)
    assert (reads.call_count, losses.call_count) == (1, 9)


@pytest.mark.filterwarnings("ignore")
def test_lightning_may_read_the_logits_after_the_optimizers_step(tmp_path):
    lightning = pytest.importorskip("lightning")

    class Task(lightning.LightningModule):
        def __init__(self, model):
            super().__init__()
            self.model, self.seen = model, []

        def training_step(self, tokens, _):
            outputs = self.model(tokens, labels=tokens)
            return {"loss": outputs.loss, "logits": outputs.logits.detach()}

        def on_train_batch_end(self, outputs, *_):
            self.seen.append(outputs["logits"].logsumexp(-1))

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), 0.1)

    def train(model):
        quiet = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False}
        trainer = lightning.Trainer(
            accelerator="cpu", max_epochs=1, default_root_dir=tmp_path, **quiet
        )
        trainer.fit(
            task := Task(model), torch.utils.data.DataLoader(TOKENS.repeat(3, 1), len(TOKENS))
        )
        return dict(enumerate(task.seen))

    with counting_reads() as reads:
        assert_agree(*map(train, pair(num_hidden_layers=1)))
    assert not reads.call_count


@pytest.mark.filterwarnings("ignore")
def test_whisper_builds_no_logits():
    sizes = {
        f"{side}_{name}": n
        for side in ("encoder", "decoder")
        for name, n in (("layers", 1), ("attention_heads", 2), ("ffn_dim", 64))
    }
    tokens = dict.fromkeys(
        ("pad_token_id", "bos_token_id", "eos_token_id", "decoder_start_token_id"), 1
    )
    config = transformers.WhisperConfig(
        vocab_size=601, d_model=64, max_source_positions=32, **sizes, **tokens
    )
    theirs, sound = transformers.WhisperForConditionalGeneration(config), torch.randn(64, 80, 64)
    nt.optimize(ours := copy.deepcopy(theirs))

    def run(model):
        (loss := model(sound, labels=LABELS).loss).backward()
        return {"loss": loss.detach(), **gradients(model)}

    with counting_reads() as reads, counting_losses() as losses:
        assert_agree(run(ours), run(theirs))
    assert (reads.call_count, losses.call_count) == (0, 1)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("family", ["llama", "gemma2"])
def test_torch_compile(family):
    ours, theirs = pair(family, num_hidden_layers=1)
    torch.compiler.reset()
    ours.compile(backend="aot_eager")
    assert_fused(ours, step(theirs))
    assert_agree(step(ours, reads_logits=True), step(theirs, reads_logits=True))
    assert "torch.compile" in report_of(ours).left[""]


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
        lambda model, x: torch.func.hessian(lambda s: model(x * s).square().mean())(torch.ones(1)),
        lambda model, x: model.to("meta")(x.to("meta")).shape,
        lambda model, x: model.double()(x.double()),
        lambda model, x: model[0](x.transpose(0, 1)).stride(),
    ],
    ids=["script", "trace", "fx", "hessian", "meta", "float64", "strides"],
)
def test_other_uses(use):
    layer = small_model().model.layers[0]
    theirs = nn.Sequential(layer.input_layernorm, layer.mlp, nn.LayerNorm(64), nn.Mish())
    ours = copy.deepcopy(theirs)
    nt.optimize(ours)
    x = torch.randn(64, 32, 64)
    assert_close(use(ours, x), use(theirs, x), rtol=1e-4, atol=1e-4)
    if not ours[2].weight.is_meta:
        ours(x.to(ours[2].weight.dtype))
        assert "mish" in said(ours)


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


@pytest.fixture
def saved_model(tmp_path):
    import tokenizers

    small_model(num_hidden_layers=1).save_pretrained(tmp_path)
    vocabulary = {"?": 0} | {
        word: i for i, word in enumerate(["the", "of", "a", "is", "and", "to", "in"], 1)
    }
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel(vocabulary, "?"))
    words.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    transformers.PreTrainedTokenizerFast(tokenizer_object=words).save_pretrained(tmp_path)
    return tmp_path


def test_the_example_of_preferences_begins_at_ln_2_and_learns(saved_model, capsys):
    with mock.patch.object(sys, "argv", ["dpo.py", "--model", str(saved_model)]):
        runpy.run_path(ROOT / "examples/dpo.py", run_name="__main__")
    first, *_, last = (float(line.split()[-1]) for line in capsys.readouterr().out.splitlines())
    assert last < first == 0.6931


def test_the_example_gives_the_same_loss_curve(saved_model, tmp_path):
    options = [
        "--model",
        saved_model,
        "--tokens",
        "1024",
        "--steps",
        "6",
        "--plot",
        tmp_path / "plot.png",
    ]
    done = subprocess.run(
        [sys.executable, ROOT / "examples/finetune.py", *options], capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
    assert "fused with cross_entropy" in done.stdout
    assert float(done.stdout.split()[-1]) < 1e-4
    assert (tmp_path / "plot.png").stat().st_size > 10_000


def _relu_network():
    torch.manual_seed(0)
    return nn.Sequential(
        nn.Linear(64, 64), nn.ReLU(), nn.Sequential(nn.Linear(64, 64), nn.Tanh()), nn.Linear(64, 3)
    ).eval()


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("change", [nt.swap, nt.optimize])
@pytest.mark.parametrize("tool", ["DeepLift", "LRP", "quantize_dynamic", "fuse_modules"])
def test_tools_that_go_by_a_modules_class(change, tool):
    def use(model):
        if tool == "quantize_dynamic":
            model = torch.ao.quantization.quantize_dynamic(model, {nn.Linear})
            return model(x), sum("quantized" in type(m).__module__ for m in model.modules())
        if tool == "fuse_modules":
            model = torch.ao.quantization.fuse_modules(model, ["0", "1"])
            return model(x), int(type(model[0]).__name__ == "LinearReLU")
        return getattr(pytest.importorskip("captum.attr"), tool)(model).attribute(x, target=1)

    x, ours = torch.randn(4096, 64), _relu_network()
    change(ours)
    # A quantized layer may round the last bit of our tanh the other way.
    atol = 5e-3 if tool == "quantize_dynamic" else 1e-4
    assert_close(use(ours), use(_relu_network()), rtol=1e-3, atol=atol)


@pytest.mark.parametrize("change", [nt.swap, nt.optimize])
def test_a_replica_runs_with_its_own_parameters(change):
    norm, x = nn.LayerNorm(64), torch.randn(4096, 64)
    change(norm)
    replica = norm._replicate_for_data_parallel()
    replica.weight, replica.bias = torch.full([64], 3.0), torch.zeros(64)
    assert_close(replica(x), 3 * norm(x))


@pytest.mark.parametrize("change", [nt.swap, nt.optimize])
def test_a_model_is_freed_without_the_garbage_collector(change):
    model = _relu_network()
    change(model)
    model(torch.randn(4096, 64)).sum().backward()
    weight = weakref.ref(model[0].weight)
    gc.disable()
    try:
        del model
        assert weight() is None
    finally:
        gc.enable()


@pytest.mark.parametrize("change", [nt.swap, nt.optimize])
@pytest.mark.parametrize("is_before", [True, False], ids=["before", "after"])
def test_unswap_beside_accelerates_hooks(change, is_before):
    from accelerate import dispatch_model

    model, x = _relu_network(), torch.randn(4096, 64)
    expected = model(x)
    steps = [lambda model: dispatch_model(model, {"": "cpu"}, force_hooks=True), change]
    for each in steps if is_before else reversed(steps):
        each(model)
    assert_close(model(x), expected)
    nt.unswap(model)
    assert torch.equal(model(x), expected)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("kind", ["layer", "encoder", "attention"])
def test_pytorchs_transformer_keeps_its_fused_path(kind):
    class Model(nn.Module):
        def __init__(self):
            super().__init__()
            self.layer = nn.TransformerEncoderLayer(64, 4, 96, batch_first=True)
            self.encoder = nn.TransformerEncoder(self.layer, 2)

        def forward(self, x, padding):
            if kind == "attention":
                return self.layer.self_attn(x, x, x, key_padding_mask=padding)[0]
            return getattr(self, kind)(x, src_key_padding_mask=padding)

    theirs = Model().eval()
    nt.optimize(ours := copy.deepcopy(theirs))
    x, padding = torch.randn(64, 32, 64), torch.arange(32).expand(64, 32) > 20
    with torch.no_grad():
        assert torch.equal(ours(x, padding), theirs(x, padding))
    assert "fused path" in str(report_of(ours))
