"""The GPT of modded-nanogpt's optimizer benchmark (Jordan, 2026), with rotary positions (Su et al., 2021)."""

import torch
from torch import nn
from torch.nn import functional

EPS = 1e-6  # torch's own depends on the type
LOGIT_CAP = 15
Rotation = tuple[torch.Tensor, torch.Tensor]


def rotation(length: int, head_size: int, device: torch.device) -> Rotation:
    """The cosines and signed sines for each position and feature. Half of the pairs of features do not turn."""
    frequencies = 1024 ** -torch.linspace(0, 1, head_size // 4, device=device)
    angles = torch.arange(length, device=device)[:, None, None] * functional.pad(frequencies, (0, head_size // 4))
    return angles.cos().repeat(1, 1, 2), torch.cat([angles.sin(), -angles.sin()], -1)


def normalised_and_rotated(heads: torch.Tensor, turn: Rotation) -> torch.Tensor:
    """Features i and i + h/2 are a pair."""
    x, (cos, sin) = functional.rms_norm(heads.float(), heads.shape[-1:], eps=EPS), turn
    return torch.addcmul(x * cos, x.roll(x.shape[-1] // 2, -1), sin).to(heads.dtype)


class Block(nn.Module):
    def __init__(self, width: int, head_size: int) -> None:
        super().__init__()
        self.head_size = head_size
        self.attention_norm = nn.RMSNorm(width, EPS)
        self.q, self.k, self.v, self.o = (nn.Linear(width, width) for _ in range(4))
        self.mlp_norm = nn.RMSNorm(width, EPS)
        self.up, self.down = nn.Linear(width, 4 * width), nn.Linear(4 * width, width)

    def forward(self, x: torch.Tensor, turn: Rotation) -> torch.Tensor:
        x = x + self.o(self.attention(self.attention_norm(x), turn))
        return x + self.down(self.up(self.mlp_norm(x)).relu().square())

    def attention(self, x: torch.Tensor, turn: Rotation) -> torch.Tensor:
        q, k, v = (layer(x).unflatten(2, (-1, self.head_size)) for layer in (self.q, self.k, self.v))
        q, k = normalised_and_rotated(q, turn), normalised_and_rotated(k, turn)
        scale = 0.12 * (128 / self.head_size) ** 0.5
        mixed = functional.scaled_dot_product_attention(
            q.transpose(1, 2), k.transpose(1, 2), v.transpose(1, 2), is_causal=True, scale=scale
        )
        return mixed.transpose(1, 2).flatten(2)


class GPT(nn.Module):
    """From tokens (batch, T) to logits (batch, T, vocabulary). Muon leaves the first and the last layer to AdamW."""

    def __init__(self, vocab_size: int, width: int = 768, layers: int = 12, head_size: int = 128) -> None:
        super().__init__()
        self.head_size = head_size
        self.embedding, self.embedding_norm = nn.Embedding(vocab_size, width), nn.RMSNorm(width, EPS)
        self.blocks = nn.ModuleList(Block(width, head_size) for _ in range(layers))
        self.head_norm, self.head = nn.RMSNorm(width, EPS), nn.Linear(width, vocab_size)
        # A norm follows the embedding, so only its rate over this deviation counts, and one rate serves all layers.
        nn.init.normal_(self.embedding.weight, std=0.02)
        for name, parameter in self.named_parameters():
            if name.endswith(("bias", ".o.weight", ".down.weight", "head.weight")):
                nn.init.zeros_(parameter)

    def forward(self, tokens: torch.Tensor) -> torch.Tensor:
        x, turn = self.embedding_norm(self.embedding(tokens)), rotation(tokens.shape[1], self.head_size, tokens.device)
        for block in self.blocks:
            x = block(x, turn)
        z = self.head(self.head_norm(x)).float()
        return LOGIT_CAP * z * (z.square() + LOGIT_CAP**2).rsqrt()
