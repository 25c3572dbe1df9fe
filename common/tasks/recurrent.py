"""The language model of Zaremba et al. (2014), and DeepSpeech 2 (Amodei et al., 2016).

Both stack LSTMs of one layer, because cuDNN hides the dropout state of a deeper one from torch's seed.
"""

from contextlib import nullcontext

import torch
from torch import nn

from common.tasks.audio import output_frames

Hidden = list[tuple[torch.Tensor, torch.Tensor]]  # h and c of each layer


class LanguageModel(nn.Module):
    def __init__(self, words: int, width: int = 1500, layers: int = 2, dropout: float = 0.65) -> None:
        super().__init__()
        self.embedding = nn.Embedding(words, width)
        self.lstms = nn.ModuleList(nn.LSTM(width, width, batch_first=True) for _ in range(layers))
        self.dropout = nn.Dropout(dropout)
        self.decoder = nn.Linear(width, words)
        nn.init.uniform_(self.embedding.weight, -0.1, 0.1)
        nn.init.uniform_(self.decoder.weight, -0.1, 0.1)
        nn.init.zeros_(self.decoder.bias)

    def forward(self, tokens: torch.Tensor, hidden: Hidden | None = None) -> tuple[torch.Tensor, Hidden]:
        """The logits of each next word, and the state for the next window, cut off from this one's graph."""
        features, carried = self.embedding(tokens), []
        for layer, lstm in enumerate(self.lstms):
            features, (h, c) = _run_lstm(lstm, self.dropout(features), hidden[layer] if hidden else None)
            carried.append((h.detach().float(), c.detach().float()))
        return self.decoder(self.dropout(features)), carried


class DeepSpeech(nn.Module):
    """In evaluation an utterance's output does not depend on how far it is padded."""

    LOOK_AHEAD = 20

    def __init__(self, labels: int, width: int = 800, layers: int = 5) -> None:
        super().__init__()
        self.convolutions = nn.ModuleList(
            nn.Sequential(convolution, nn.BatchNorm2d(32), nn.Hardtanh(0, 20))
            for convolution in (nn.Conv2d(1, 32, (41, 11), 2, (20, 5)), nn.Conv2d(32, 32, (21, 11), (2, 1), (10, 5)))
        )
        inputs = [32 * 41] + [width] * (layers - 1)  # 41 is what the convolutions leave of 161 frequencies
        self.norms = nn.ModuleList(nn.BatchNorm1d(width) if layer else nn.Identity() for layer in range(layers))
        self.lstms = nn.ModuleList(nn.LSTM(size, width, batch_first=True) for size in inputs)
        self.look_ahead = nn.Conv1d(width, width, 1 + self.LOOK_AHEAD, groups=width, bias=False)
        self.norm = nn.BatchNorm1d(width)
        self.decoder = nn.Linear(width, labels, bias=False)

    def forward(self, spectrograms: torch.Tensor, frames: torch.Tensor) -> torch.Tensor:
        """From (batch, frequency, time), padded with zeros after `frames`, to logits (batch, time / 2, label)."""
        times = torch.arange(output_frames(spectrograms.shape[2]), device=spectrograms.device)
        is_padding = times >= output_frames(frames.to(times.device, non_blocking=True))[:, None]
        features = spectrograms[:, None]
        for convolution in self.convolutions:
            features = convolution(features).masked_fill(is_padding[:, None, None], 0)
        features = features.flatten(1, 2)
        for norm, lstm in zip(self.norms, self.lstms, strict=True):
            features = _run_lstm(lstm, norm(features).mT, None)[0].mT
        features = nn.functional.pad(features.masked_fill(is_padding[:, None], 0), (0, self.LOOK_AHEAD))
        return self.decoder(self.norm(self.look_ahead(features).clamp(0, 20)).mT)


def _run_lstm(
    lstm: nn.Module, features: torch.Tensor, state: tuple[torch.Tensor, torch.Tensor] | None
) -> tuple[torch.Tensor, tuple[torch.Tensor, torch.Tensor]]:
    # Most CPUs have no 16-bit kernel for it. For cuDNN, autocast may turn bf16 into fp16, with no loss scale.
    is_cuda_fp16 = features.is_cuda and torch.get_autocast_dtype("cuda") == torch.float16
    with nullcontext() if is_cuda_fp16 else torch.autocast(features.device.type, enabled=False):
        return lstm(features.float(), state)
