"""A step of mL-BFGS against the two-loop recursion."""

import sys
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

import argparse
import copy
from functools import partial

import torch

from benchmarks.harness import default_device, interleaved_medians, print_hardware, print_ratios, seconds
from common.models.zoo import small_stem_resnet
from common.optim.mlbfgs import BlockMLBFGS
from tests.testbed.two_loop import TwoLoopSlimBlock

PAIRS = 10


def step_time(rounds: int) -> dict[str, float]:
    """ResNet-18's 11M parameters in a block for each stage, with a full history. No timed step forms a pair."""
    ours_model = small_stem_resnet("resnet18", 10).to(default_device())
    models = {"ours": ours_model, "two_loop": copy.deepcopy(ours_model)}
    blocks = {
        name: [list(part.parameters()) for part in model.children() if list(part.parameters())]
        for name, model in models.items()
    }
    ours = BlockMLBFGS(ours_model.parameters(), blocks["ours"], 1e-3, weight_decay=1e-4, update_freq=1, history=PAIRS)
    baseline = TwoLoopSlimBlock(blocks["two_loop"], 1e-3, update_freq=1, history=PAIRS)
    for _ in range(PAIRS + 1):
        for own, twin in zip(*(model.parameters() for model in models.values()), strict=True):
            own.grad = own.detach() + 0.01 * torch.randn_like(own)
            twin.grad = own.grad.clone()
        ours.step()
        baseline.step()
    ours.param_groups[0]["update_freq"] = baseline.update_freq = 10**9
    times = interleaved_medians(
        {"ours": partial(seconds, ours.step), "two_loop": partial(seconds, baseline.step)}, rounds
    )
    copies = ours.memory_bytes() / sum(parameter.nbytes for parameter in ours_model.parameters())
    print(f"A step: ours {1e3 * times['ours']:.1f} ms, two-loop {1e3 * times['two_loop']:.1f} ms; {copies:.0f} copies")
    return {"mlbfgs_vs_two_loop": times["ours"] / times["two_loop"]}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=15)
    rounds = parser.parse_args().rounds
    print_hardware(default_device())
    print_ratios(**step_time(rounds))


if __name__ == "__main__":
    main()
