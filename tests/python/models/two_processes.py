"""One of the two processes of a test in test_tools.py. It takes its rank and a file to meet at."""

import sys

import nonlin.torch as nt
import torch
import torch.distributed as dist
from small_models import (
    LABELS,
    TOKENS,
    assert_agree,
    counting_losses,
    counting_reads,
    report_of,
    said,
    small_model,
)
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel

rank = int(sys.argv[1])
dist.init_process_group("gloo", f"file://{sys.argv[2]}", rank=rank, world_size=2)
mesh = init_device_mesh("cpu", (2,))


def sharded(model, *more, **options):
    for module in (*model.model.layers, *more, model):
        fully_shard(module, mesh=mesh, **options)
    return model


#: How to distribute a model, and whether its loss is still fused then.
WAYS = [
    (DistributedDataParallel, True),
    (lambda model: DistributedDataParallel(model, find_unused_parameters=True), True),
    (lambda model: DistributedDataParallel(model, static_graph=True), True),
    (sharded, True),
    (lambda model: sharded(model, reshard_after_forward=True), True),
    (lambda model: sharded(model, model.lm_head), False),
]


def train(model, reads_logits):
    optimizer, results = torch.optim.SGD(model.parameters(), 0.1), {}
    for step in range(2):
        outputs = model(TOKENS.roll(rank, 1), labels=LABELS)
        loss = outputs.loss + (outputs.logits.square().mean() if reads_logits else 0)
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        results[step] = loss.detach()
    for name, parameter in model.named_parameters():
        results[name] = getattr(parameter, "full_tensor", parameter.detach)()
    return results


for distribute, is_fused in WAYS:
    for reads_logits, is_optimized_first in ((False, True), (True, True), (False, False)):
        ours, theirs = (small_model("granite", num_hidden_layers=1) for _ in range(2))
        theirs = distribute(theirs)
        if is_optimized_first:
            nt.optimize(ours)
        ours = distribute(ours)
        nt.optimize(ours)
        with counting_reads() as reads, counting_losses() as losses:
            assert_agree(train(ours, reads_logits), train(theirs, reads_logits))
        assert (losses.call_count, reads.call_count) == (
            2 * is_fused,
            2 * (reads_logits or not is_fused),
        )
        assert {"rms_norm", "gated"} <= said(ours), report_of(ours)
dist.destroy_process_group()
