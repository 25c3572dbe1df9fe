"""The GPT against its definition."""

import math

import pytest
import torch
from torch import nn

from common.models.size import count_parameters
from common.models.transformer import GPT
from common.optim.muon import split_for_muon


def plain_logits(weights, tokens, layers, h):
    """In float64, with complex rotations and an explicit mask."""
    w = {name: value.double() for name, value in weights.items()}

    def norm(x, name=None):
        return x / (x.square().mean(-1, keepdim=True) + 1e-6).sqrt() * (w[f"{name}.weight"] if name else 1)

    def linear(x, name):
        return x @ w[f"{name}.weight"].T + w[f"{name}.bias"]

    def rotated(x):
        speeds = [1024 ** (-i / (h / 4 - 1)) if i < h / 4 else 0 for i in range(h // 2)]
        angles = torch.outer(torch.arange(len(x)), torch.tensor(speeds, dtype=torch.float64))
        turned = torch.complex(x[:, : h // 2], x[:, h // 2 :]) * torch.exp(-1j * angles)
        return torch.cat([turned.real, turned.imag], 1)

    x, later = norm(w["embedding.weight"][tokens], "embedding_norm"), torch.ones(len(tokens), len(tokens)).triu(1) > 0
    for block in (f"blocks.{number}" for number in range(layers)):
        heads = (linear(norm(x, f"{block}.attention_norm"), f"{block}.{name}").split(h, 1) for name in "qkv")
        mixed = [
            (0.12 * math.sqrt(128 / h) * rotated(norm(q)) @ rotated(norm(k)).T).masked_fill(later, -math.inf).softmax(1)
            @ v
            for q, k, v in zip(*heads, strict=True)
        ]
        x = x + linear(torch.cat(mixed, 1), f"{block}.o")
        x = x + linear(linear(norm(x, f"{block}.mlp_norm"), f"{block}.up").clamp(min=0) ** 2, f"{block}.down")
    z = linear(norm(x, "head_norm"), "head")
    return 15 * z / (z**2 + 225).sqrt()


@pytest.mark.parametrize("head_size", [8, 24])
def test_the_logits_are_those_of_the_definition_and_ignore_later_tokens(head_size):
    torch.manual_seed(0)
    model, tokens = GPT(50, 48, 2, head_size), torch.randint(50, (2, 40))
    for name, parameter in model.named_parameters():
        nn.init.normal_(parameter, std=1.0 if "norm" in name or name == "head.weight" else 0.2)
    logits = model(tokens)
    for row, own in zip(tokens, logits, strict=True):
        torch.testing.assert_close(own.double(), plain_logits(model.state_dict(), row, 2, head_size), atol=1e-4, rtol=0)
    tokens[:, 17] = (tokens[:, 17] + 1) % 50
    assert (model(tokens) != logits).any(2).any(0).tolist() == [False] * 17 + [True] * 23


def test_the_sizes_and_the_first_step():
    with torch.device("meta"):
        assert count_parameters(GPT(50_304)) == 162_354_816
    model, tokens = GPT(256, 128, 4, 32), torch.randint(256, (2, 8))
    of_muon = sum(p.numel() for group in split_for_muon(model) if group["muon"] for p in group["params"])
    assert (count_parameters(model), of_muon) == (858_112, 786_432)
    (loss := nn.functional.cross_entropy(model(tokens).mT, tokens)).backward()
    assert loss.item() == pytest.approx(math.log(256))
    assert [name for name, p in model.named_parameters() if p.grad.any()] == ["head.weight", "head.bias"]
