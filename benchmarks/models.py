"""Published models after `optimize`, beside the untouched ones, both eager and compiled."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any

import own_models
import processes
import torch
from cells import Cell
from tables import COMPILED
from timing import OURS, Call

PEER = "untouched"
TRAINING, CHECKPOINTED = "training", "training with checkpoints"
INFERENCE, GENERATING = "inference", "generating"
OUTSIDE = "outside products and attention"
NEW_TOKENS = 16
_USUAL = {TRAINING: (4, 128), INFERENCE: (4, 128)}


@dataclass(frozen=True)
class Model:
    #: On Hugging Face, with its class there. With no class, a function of own_models.
    path: str
    kind: str
    #: For each, the batch and the number of tokens.
    jobs: dict[str, tuple[int, int]]


MODELS = {
    "SmolLM2-135M": Model(
        "HuggingFaceTB/SmolLM2-135M-Instruct",
        "AutoModelForCausalLM",
        {TRAINING: (2, 512), CHECKPOINTED: (4, 512), GENERATING: (1, 1)},
    ),
    "distilgpt2": Model(
        "distilbert/distilgpt2", "AutoModelForCausalLM", _USUAL | {GENERATING: (1, 1)}
    ),
    "MiniLM": Model("sentence-transformers/all-MiniLM-L6-v2", "AutoModel", _USUAL),
    "flan-t5-small": Model("google/flan-t5-small", "AutoModelForSeq2SeqLM", _USUAL),
    "dinov2-small": Model("facebook/dinov2-small", "AutoModel", dict.fromkeys(_USUAL, (2, 257))),
    "whisper-tiny": Model(
        "openai/whisper-tiny", "AutoModelForSpeechSeq2Seq", dict.fromkeys(_USUAL, (1, 64))
    ),
    "vit-base": Model("google/vit-base-patch16-224", "AutoModelForImageClassification", {}),
    "bert-base": Model("google-bert/bert-base-uncased", "AutoModelForMaskedLM", {}),
    "a hand-written GPT": Model("gpt", "", {TRAINING: (4, 256), INFERENCE: (4, 256)}),
    "a U-Net's blocks": Model("convolutions", "", dict.fromkeys(_USUAL, (4, 64))),
}
NAMES = [name for name, model in MODELS.items() if model.jobs]


def published(name: str, dtype: Any = torch.float32) -> Any:
    import transformers

    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    described = MODELS[name]
    return getattr(transformers, described.kind).from_pretrained(described.path, dtype=dtype)


def with_lora(model: Any) -> Any:
    import peft

    return peft.get_peft_model(model, peft.LoraConfig(target_modules="all-linear"))


def _inputs(model: Any, job: str, batch: int, length: int) -> dict[str, Any]:
    tokens = torch.randint(1000, 20000, (batch, length))
    shapes = {"pixel_values": (batch, 3, 224, 224), "input_features": (batch, 80, 3000)}
    name = model.main_input_name
    inputs = {name: torch.randn(shapes[name]) if name in shapes else tokens}
    if job in (TRAINING, CHECKPOINTED) and model.can_generate():
        return inputs | {"labels": tokens, "use_cache": False}
    return inputs | ({"decoder_input_ids": tokens} if model.config.is_encoder_decoder else {})


def _own_step(model: Any, x: Any, is_trained: bool) -> Any:
    with torch.set_grad_enabled(is_trained):
        loss = own_models.loss_of(model, x)
    if is_trained:
        loss.backward()
        model.zero_grad()
    return loss.detach()


def _step(name: str, job: str, is_optimized: bool, is_compiled: bool) -> Call:
    import nonlin.torch

    described, is_trained = MODELS[name], job in (TRAINING, CHECKPOINTED)
    torch.manual_seed(0)
    model = published(name) if described.kind else getattr(own_models, described.path)()
    model.train(is_trained)
    if job == CHECKPOINTED:
        model.activation_checkpointing_enable()
    if is_optimized:
        nonlin.torch.optimize(model)
    if is_compiled:
        model.compile()
    torch.manual_seed(0)
    if not described.kind:
        x = own_models.batch_for(described.path, *described.jobs[job])
        return partial(_own_step, model, x, is_trained)
    inputs = _inputs(model, job, *described.jobs[job])

    def train() -> Any:
        torch.manual_seed(0)
        outputs = model(**inputs)
        loss = outputs.loss if "labels" in inputs else outputs[0].square().mean()
        loss.backward()
        model.zero_grad()
        return loss.detach()

    def infer() -> Any:
        with torch.no_grad():
            if job != GENERATING:
                return model(**inputs)[0][0, 0].norm()
            lengths = {"min_new_tokens": NEW_TOKENS, "max_new_tokens": NEW_TOKENS}
            return model.generate(**inputs, **lengths, do_sample=False).sum()

    return train if is_trained else infer


def cells(names: list[str], threads: int, eager: bool = False) -> Iterator[Cell]:
    for name in names:
        for job, (batch, length) in MODELS[name].jobs.items():
            row = f"{job}, " + (
                f"{NEW_TOKENS} tokens" if job == GENERATING else f"{batch} × {length}"
            )
            for is_compiled in (False,) if eager else (False, True):
                makers = {
                    who: partial(_step, name, job, who == OURS, is_compiled) for who in (OURS, PEER)
                }
                profiles = (name, job) == (NAMES[0], TRAINING) and not is_compiled
                rounds = 3 if name == NAMES[0] and job != GENERATING else 7
                found = processes.measure(makers, rounds, profiles=profiles)
                seconds, mib, others = (
                    {who: getattr(each, field) for who, each in found.items()}
                    for field in ("seconds", "peak_mib", "other_seconds")
                )
                yield Cell(name, row + COMPILED * is_compiled, 0, threads, seconds, mib=mib)
                if profiles:
                    yield Cell(name, OUTSIDE, 0, threads, others)
