"""Models as people write them by hand, with random weights."""

# mypy: disable-error-code="misc"

import torch
from torch import Tensor, nn
from torch.nn import functional as F

VOCABULARY = 50257


class _Block(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.before_attention, self.before_mlp = nn.LayerNorm(width), nn.LayerNorm(width)
        self.qkv, self.mix = nn.Linear(width, 3 * width), nn.Linear(width, width)
        self.up, self.down = nn.Linear(width, 4 * width), nn.Linear(4 * width, width)

    def forward(self, h: Tensor) -> Tensor:
        heads = self.qkv(self.before_attention(h)).unflatten(-1, (3, -1, 64)).permute(2, 0, 3, 1, 4)
        attended = F.scaled_dot_product_attention(*heads, is_causal=True)
        h = h + self.mix(attended.transpose(1, 2).flatten(2))
        return h + self.down(F.gelu(self.up(self.before_mlp(h))))


def gpt(width: int = 256, depth: int = 6) -> nn.Module:
    """From tokens to logits."""
    return nn.Sequential(
        nn.Embedding(VOCABULARY, width),
        *(_Block(width) for _ in range(depth)),
        nn.LayerNorm(width),
        nn.Linear(width, VOCABULARY, bias=False),
    )


class _Residual(nn.Sequential):
    def forward(self, h: Tensor) -> Tensor:
        return h + super().forward(h)


def convolutions(width: int = 64, depth: int = 4) -> nn.Module:
    """The residual blocks of a U-Net, from images to images."""

    def layers() -> list[nn.Module]:
        return [nn.GroupNorm(32, width), nn.SiLU(), nn.Conv2d(width, width, 3, padding=1)]

    blocks = (_Residual(*layers(), *layers()) for _ in range(depth))
    return nn.Sequential(nn.Conv2d(3, width, 3, padding=1), *blocks, nn.Conv2d(width, 3, 1))


def loss_of(model: nn.Module, x: Tensor) -> Tensor:
    y = model(x)
    return (
        F.mse_loss(y, x) if x.is_floating_point() else F.cross_entropy(y.flatten(0, 1), x.flatten())
    )


def batch_for(name: str, batch: int, length: int) -> Tensor:
    if name == "gpt":
        return torch.randint(VOCABULARY, (batch, length))
    return torch.randn(batch, 3, length, length)
