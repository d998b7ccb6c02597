"""Whole programs as people run them, with and without `optimize`: the time, and the peak memory."""

import tempfile
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import models
import nonlin.torch as nt
import processes
import torch
from cells import Cell
from timing import OURS, Call

SMOL, BERT = "SmolLM2-135M", "bert-base"
LENGTHS = 430, 512, 471, 498, 455
BEYOND = "beyond the weights"
Prepare = Callable[[Any], Any]


def _loop(model: Any, batches: list[tuple[Any, Any]]) -> Call:
    optimizer = torch.optim.AdamW([p for p in model.parameters() if p.requires_grad], lr=5e-5)
    outputs: Any = None

    def step() -> Any:
        nonlocal outputs  # The last step's are alive during the next forward.
        tokens, labels = batches.pop(0)
        outputs = model(tokens, labels=labels)
        outputs.loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        return outputs.loss.detach()

    model.train()
    return step


def _tokens(*shape: int) -> Any:
    return torch.randint(1000, 20000, shape)


def _causal(prepare: Prepare, has_lora: bool = False) -> Call:
    model = models.published(SMOL)
    prepare(model := models.with_lora(model) if has_lora else model)
    return _loop(model, [(tokens := _tokens(2, length), tokens) for length in LENGTHS])


def _in_bfloat16(prepare: Prepare) -> Call:
    prepare(model := models.published(SMOL, "auto"))
    return _loop(model, [(tokens := _tokens(1, 256), tokens)])


def _masked(prepare: Prepare) -> Call:
    prepare(model := models.published(BERT))
    batches = [_tokens(8, 128) for _ in range(3)]
    return _loop(model, [(t, t.masked_fill(torch.rand(t.shape) > 0.15, -100)) for t in batches])


def _settings() -> dict[str, Any]:
    folder = tempfile.mkdtemp()
    return {"output_dir": folder, "use_cpu": True, "save_strategy": "no", "disable_tqdm": True}


def _evaluation(prepare: Prepare) -> Call:
    import transformers

    prepare(model := models.published(SMOL))
    rows = [{"input_ids": tokens, "labels": tokens} for tokens in _tokens(8, 512)]
    trainer = transformers.Trainer(model, transformers.TrainingArguments(**_settings()))
    return lambda: trainer.evaluate(rows)["eval_loss"]


def _trl(method: str, prepare: Prepare) -> Call:
    import datasets
    import peft
    import transformers
    import trl

    datasets.disable_progress_bars()
    tokenizer = transformers.AutoTokenizer.from_pretrained(models.MODELS[SMOL].path)
    fields = ("text",) if method == "SFT" else ("prompt", "chosen", "rejected")
    words = [word for word in sorted(tokenizer.vocab) if word.isascii() and word.isalpha()]

    def text() -> str:
        picked = torch.randint(len(words), (16 if method == "SFT" else 4,))
        return "".join(f" {words[index]}" for index in picked)

    rows = datasets.Dataset.from_list([{field: text() for field in fields} for _ in range(8)])
    prepare(model := models.published(SMOL, "auto"))
    config = getattr(trl, f"{method}Config")(max_steps=1, **_settings())
    trainer = getattr(trl, f"{method}Trainer")(
        model, args=config, train_dataset=rows, processing_class=tokenizer,
        peft_config=peft.LoraConfig(),
    )  # fmt: skip
    return lambda: trainer.train().training_loss


#: By name: what it is, how it begins, its steps, and how far the two losses may be apart.
PROGRAMS: dict[str, tuple[str, Callable[[Prepare], Call], int, float]] = {
    "full": ("SmolLM2-135M in float32, 5 steps of 2 × 430 to 512 tokens", _causal, 5, 1e-4),
    "lora": ("the same with LoRA on all linear layers", partial(_causal, has_lora=True), 5, 1e-4),
    "bfloat16": ("SmolLM2-135M in bfloat16, a step of 256 tokens", _in_bfloat16, 1, 1e-2),
    "sft": ("TRL's `SFTTrainer` with LoRA, a step of 8 short texts", partial(_trl, "SFT"), 1, 1e-2),
    "dpo": ("TRL's `DPOTrainer` with LoRA, a step of 8 short pairs", partial(_trl, "DPO"), 1, 1e-2),
    "masked": ("BERT-Base with 15% of 8 × 128 tokens scored, 3 steps", _masked, 3, 1e-4),
    "evaluate": (
        f"`Trainer.evaluate()` of SmolLM2-135M on 8 × 512, {BEYOND}",
        _evaluation,
        1,
        1e-4,
    ),
}
NAMES = list(PROGRAMS)


def _begin(name: str, is_optimized: bool) -> Call:
    torch.manual_seed(0)
    return PROGRAMS[name][1](nt.optimize if is_optimized else lambda model: None)


def cells(names: list[str], threads: int) -> Iterator[Cell]:
    for name in names:
        title, _, steps, tolerance = PROGRAMS[name]
        makers = {who: partial(_begin, name, who == OURS) for who in (OURS, models.PEER)}
        seconds, mib = processes.run_whole(makers, steps, tolerance, is_beyond=BEYOND in title)
        yield Cell(name, title, 0, threads, seconds, mib=mib)
