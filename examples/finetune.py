"""Fine-tune a language model with and without `optimize`, and plot the loss, time and memory.

Needs torch, transformers, matplotlib and tqdm. Each version runs in a process of its own, so that
neither inherits the other's memory.
"""

import argparse
import multiprocessing
import resource
import statistics
import sys
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import nonlin.torch as nt
import torch
from matplotlib.figure import Figure
from tqdm import trange
from transformers import AutoModelForCausalLM, AutoTokenizer

MANUAL = sorted((Path(__file__).parents[1] / "docs").glob("*.md"))
MEASURES = ("loss", "seconds for a step", "the process's peak memory, MiB")
#: macOS counts ru_maxrss in bytes, and Linux in KiB.
MAXRSS_PER_MIB = 2**20 if sys.platform == "darwin" else 2**10
#: For each of MEASURES, its value at every step.
History = list[tuple[float, ...]]


def train(options: argparse.Namespace, version: str) -> History:
    model = AutoModelForCausalLM.from_pretrained(options.model, dtype=torch.float32).train()
    if options.lora:
        import peft

        torch.manual_seed(0)
        model = peft.get_peft_model(model, peft.LoraConfig(target_modules="all-linear"))
    report = nt.optimize(model) if version == "optimized" else None  # The only difference.

    text = "\n".join(path.read_text() for path in options.text)
    tokens = torch.tensor(
        AutoTokenizer.from_pretrained(options.model)(text, verbose=False).input_ids
    )
    windows = tokens.unfold(0, options.tokens, 1)
    optimizer = torch.optim.AdamW([p for p in model.parameters() if p.requires_grad], lr=5e-5)
    torch.manual_seed(0)
    history = []
    for _ in (progress := trange(options.steps, desc=version)):
        batch = windows[torch.randint(len(windows), (options.batch,))]
        start = time.perf_counter()
        outputs = model(batch, labels=batch)
        (loss := outputs.loss).backward()
        optimizer.step()
        optimizer.zero_grad()
        peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / MAXRSS_PER_MIB
        history.append((loss.item(), time.perf_counter() - start, peak))
        progress.set_postfix(loss=f"{loss.item():.3f}")
    if report:
        print(report, end="\n\n", flush=True)
    return list(zip(*history, strict=True))


def save_plot(histories: dict[str, History], path: Path) -> None:
    figure = Figure(figsize=(11, 3.2), layout="constrained")
    for index, (axes, title) in enumerate(zip(figure.subplots(1, 3), MEASURES, strict=True)):
        for (version, history), style in zip(histories.items(), ("-", "--"), strict=True):
            axes.plot(range(1, len(history[index]) + 1), history[index], style, label=version)
        axes.set(xlabel="step", title=title, ylim=(0, 1.1 * axes.get_ylim()[1]))
    figure.axes[0].legend()
    figure.savefig(path)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="a name or a folder"
    )
    parser.add_argument(
        "--text", nargs="+", type=Path, default=MANUAL, help="default: nonlin's manual"
    )
    parser.add_argument("--lora", action="store_true", help="train adapters, which needs peft")
    parser.add_argument("--steps", type=int, default=50)
    parser.add_argument("--batch", type=int, default=2)
    parser.add_argument("--tokens", type=int, default=512)
    parser.add_argument("--plot", type=Path, default="finetune.png", help="where to save the plot")
    options = parser.parse_args()

    histories = {}
    for version in ("untouched", "optimized"):
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
            histories[version] = process.submit(train, options, version).result()
    save_plot(histories, options.plot)
    for version, (losses, seconds, peaks) in histories.items():
        print(
            f"{version}: loss {losses[0]:.4f} to {losses[-1]:.4f}, "
            f"{statistics.median(seconds):.2f} s a step, at most {peaks[-1]:,.0f} MiB"
        )
    curves = zip(*(losses for losses, _, _ in histories.values()), strict=True)
    print(f"the losses differ by at most {max(abs(a - b) for a, b in curves):.1e}")


if __name__ == "__main__":
    main()
