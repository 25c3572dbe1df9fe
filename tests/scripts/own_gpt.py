"""A user's language models, for test_gpt.py."""

import os

import torch
from torch import nn


class Recording(nn.Embedding):
    """Notes the first token of each window that counts in a step."""

    def __init__(self, vocab_size):
        super().__init__(vocab_size, vocab_size)

    def forward(self, tokens):
        def note(gradient):
            with open(os.environ["SEEN"], "a") as file:
                file.write("".join(f"{token}\n" for token in tokens[:, 0].tolist()) * bool(gradient.any()))

        logits = super().forward(tokens)
        if logits.requires_grad:
            logits.register_hook(note)
        return logits


class Peeking(Recording):
    def forward(self, tokens):
        return self.weight[tokens] + self.weight[tokens].mean(1, keepdim=True)


class WithLoss(Recording):
    def forward(self, tokens):
        return self.weight[tokens], None


class Short(Recording):
    def forward(self, tokens):
        return self.weight[tokens] + torch.zeros(5, 1)
