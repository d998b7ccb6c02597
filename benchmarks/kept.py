"""The memory that a forward leaves allocated for its backward, with and without `optimize`."""

import ctypes
import time
from collections.abc import Callable, Iterator
from typing import Any

import models
import nonlin as nl
import nonlin.torch as nt
import own_models
import torch
from cells import Cell
from timing import OURS

Subject = tuple[Any, Callable[[], Any]]


def _decoder() -> Subject:
    model = models.with_lora(models.published("SmolLM2-135M"))
    tokens = torch.randint(1000, 20000, (2, 512))
    return model, lambda: model(tokens, labels=tokens, use_cache=False).loss


def _vision_transformer() -> Subject:
    model, images = models.published("vit-base"), torch.randn(2, 3, 224, 224)
    return model, lambda: model(images, labels=torch.tensor([1, 2])).loss


def _bert(is_classifier: bool) -> Subject:
    model, tokens = models.published("bert-base"), torch.randint(1000, 20000, (8, 256))
    labels = tokens.masked_fill(torch.rand(tokens.shape) >= 0.15, -100)
    if is_classifier:
        import transformers

        model, labels = transformers.BertForSequenceClassification(model.config), tokens[:, 0] % 2
    mask = torch.arange(256) < torch.linspace(192, 256, 8)[:, None]
    return model, lambda: model(tokens, attention_mask=mask, labels=labels).loss


def _own(name: str, batch: int, length: int) -> Subject:
    model, x = getattr(own_models, name)(), own_models.batch_for(name, batch, length)
    return model, lambda: own_models.loss_of(model, x)


SUBJECTS: dict[str, Callable[[], Subject]] = {
    "SmolLM2-135M with LoRA, 2 × 512": _decoder,
    "ViT-Base, 2 images": _vision_transformer,
    "a BERT-Base classifier with dropout, 8 × 256": lambda: _bert(True),
    "BERT-Base's masked language model with dropout, 8 × 256": lambda: _bert(False),
    "group norm, SiLU and convolutions, 8 images of 64 × 64": lambda: _own("convolutions", 8, 64),
    "a hand-written GPT with its loss outside, 8 × 256": lambda: _own("gpt", 8, 256),
}
NAMES = ["kept"]


class _Heap(ctypes.Structure):
    _fields_ = [("counts", ctypes.c_size_t * 10)]


def _allocated_mib() -> float:
    """What glibc has handed out, in mapped blocks and in its heap. Its holes do not count."""
    nl.empty_cache()
    (ask := ctypes.CDLL(None).mallinfo2).restype = _Heap
    counts = ask().counts
    return float(counts[4] + counts[7]) / 2**20


def cells(names: list[str], threads: int) -> Iterator[Cell]:
    for title, make in SUBJECTS.items():
        model, forward = make()
        model.train()
        seconds, mib = {}, {}
        for who in (models.PEER, OURS):
            if who == OURS:
                nt.optimize(model)
            before, start = _allocated_mib(), time.perf_counter()
            loss = forward()
            seconds[who], mib[who] = time.perf_counter() - start, _allocated_mib() - before
            del loss
        yield Cell("kept", title, 0, threads, seconds, mib=mib)
