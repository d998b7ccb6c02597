"""Direct preference optimization in a plain loop, which never builds the logits.

Needs torch and transformers. It teaches a small chat model to prefer short answers.
"""

import argparse
from typing import Any

import nonlin as nl
import torch
from torch.nn import functional as F
from transformers import AutoModelForCausalLM, AutoTokenizer

#: A prompt, the answer to prefer, and the other one.
PAIRS = [
    ("Where is the Louvre?", " In Paris.", " Well, as it happens, it is to be found in Paris."),
    ("What is two and two?", " Four.", " That is a fine question, and the answer to it is four."),
    ("Is ice cold?", " Yes.", " In most of the cases that come to mind, it is indeed cold."),
]
IGNORED, BETA = -100, 0.1


def batch_of(tokenizer: Any) -> tuple[torch.Tensor, torch.Tensor]:
    """The tokens of the preferred answers and then of the others, and each place's next token."""
    tokens, targets = [], []
    for side in (1, 2):
        for pair in PAIRS:
            prompt, answer = (tokenizer(text).input_ids for text in (pair[0], pair[side]))
            tokens.append(torch.tensor(prompt + answer))
            targets.append(torch.tensor([IGNORED] * (len(prompt) - 1) + answer + [IGNORED]))
    pad = torch.nn.utils.rnn.pad_sequence
    return pad(tokens, True), pad(targets, True, IGNORED)


def preference(model: Any, tokens: torch.Tensor, targets: torch.Tensor) -> torch.Tensor:
    """For each pair, how much more likely the model finds the preferred answer, as a logarithm."""
    hidden = model.base_model(tokens).last_hidden_state
    scores = nl.linear_log_probs(hidden, model.get_output_embeddings().weight, targets)
    preferred, other = scores.log_probs.sum(-1).chunk(2)
    return preferred - other


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="a name or a folder"
    )
    parser.add_argument("--steps", type=int, default=5)
    options = parser.parse_args()
    model = AutoModelForCausalLM.from_pretrained(options.model, dtype=torch.float32)
    batch = batch_of(AutoTokenizer.from_pretrained(options.model))
    with torch.no_grad():
        at_first = preference(model, *batch)
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-5)
    for step in range(options.steps):
        loss = -F.logsigmoid(BETA * (preference(model, *batch) - at_first)).mean()
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        print(f"step {step + 1}: loss {loss.item():.4f}")


if __name__ == "__main__":
    main()
