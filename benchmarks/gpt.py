"""The GPT's speed against a bare loop and with each optimizer, and its time to a loss against a textbook GPT-2."""

import sys
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

import argparse
import logging
import math
import tempfile
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from statistics import median
from typing import NamedTuple

import numpy as np
import torch
from torch import nn

import trainer_multi
from benchmarks.harness import default_device, interleaved_medians, print_hardware, print_ratios, seconds
from common import cli
from common.cli import multi
from common.cli.tasks import Task, open_task
from common.optim import Precision, cosine
from common.run import Run, start_run

WIDTH, LAYERS, HEADS, WINDOW, BATCH = 128, 4, 4, 64, 12  # of nanoGPT's command for a CPU
SMALL = f"--hidden-size {WIDTH} --hidden-layers {LAYERS} --head-size {WIDTH // HEADS} --num-steps {WINDOW} -b {BATCH}"
TEXTBOOK_STEPS, TEXTBOOK_WARMUP, VALIDATE_EVERY = 2000, 100, 50
SEEDS = (1, 2, 3)


class Training(NamedTuple):
    run: Run
    task: Task
    optimizer: torch.optim.Optimizer
    precision: Precision
    epoch: Callable[[], None]


@contextmanager
def training(options: argparse.Namespace, flags: str) -> Iterator[Training]:
    """As trainer_multi.py sets it up, with its checkpoints and its log."""
    with tempfile.TemporaryDirectory() as folder:
        words = ["--dataset", "text", "--precision", options.precision, *flags.split(), "--output-dir", folder]
        args, phases, settings = multi.parse(trainer_multi.build_parser(), [*words, "--data", str(options.data)])
        with start_run(settings) as run, open_task(args, run, (), precision := cli.build_precision(args, run)) as task:
            sync, recipe = cli.build_sync(args, task.model, run, task.train), cli.build_recipe(args, task.model, 0)
            optimizer, _ = cli.build_optimizers(args, task.model, sync.group, precision, decay_1d=False)
            cli.register_training(run, task.model, sync, optimizer=optimizer, precision=precision)
            run.begin(task.details)
            schedule = partial(trainer_multi.learning_rate, args, phases)

            def epoch() -> None:
                parts = run, task, sync.module, optimizer, precision, schedule, recipe, sync, None
                trainer_multi.train_one_epoch(*parts, batches_per_update=1, diagnose=False, unscale=True)
                run.progress.epoch, run.progress.position = run.progress.epoch + 1, 0

            yield Training(run, task, optimizer, precision, epoch)


def step(model: nn.Module, optimizer: torch.optim.Optimizer, precision: Precision, *batch: torch.Tensor) -> None:
    with precision.autocast():
        loss = nn.functional.cross_entropy(model(batch[0]).flatten(0, 1), batch[1].flatten())
    loss.backward()
    nn.utils.clip_grad_norm_(model.parameters(), 1.0)
    optimizer.step()
    optimizer.zero_grad()


def loop_speed(options: argparse.Namespace) -> dict[str, float]:
    """The bare loop has AdamW, whose short step shows a loop's overhead most."""
    size, tokens = ("", 8 * 1024 * options.steps) if options.default_size else (SMALL, BATCH * WINDOW * options.steps)
    flags = f"{size} --epoch-tokens {tokens} --epochs {options.rounds + 1} --optimizer"
    with ExitStack() as stack:
        ours = {name: stack.enter_context(training(options, f"{flags} {name}")) for name in ("adamw", "muon", "soap")}
        _, task, optimizer, precision, _ = ours["adamw"]
        batch = next(task.train.epoch(0))

        def bare() -> None:
            for _ in range(options.steps):
                step(task.model, optimizer, precision, *batch)

        loops = {"bare": partial(seconds, bare)} | {name: partial(seconds, ours[name].epoch) for name in ours}
        times = interleaved_medians(loops, options.rounds)
    for name, took in times.items():
        print(f"{name}: {tokens / took:,.0f} tokens/s, {1e3 * took / options.steps:.1f} ms a step", flush=True)
    costs = {f"{name}_step_vs_adamw": times[name] / times["adamw"] for name in ("muon", "soap")}
    return {"speed_vs_bare_loop": times["bare"] / times["adamw"], **costs}


class TextbookBlock(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.norms = nn.ModuleList(nn.LayerNorm(WIDTH, bias=False) for _ in range(2))
        shapes = (WIDTH, 3 * WIDTH), (WIDTH, WIDTH), (WIDTH, 4 * WIDTH), (4 * WIDTH, WIDTH)
        self.qkv, self.out, self.up, self.down = (nn.Linear(*shape, bias=False) for shape in shapes)
        for layer in (self.qkv, self.out, self.up, self.down):
            nn.init.normal_(layer.weight, std=0.02 / math.sqrt(2 * LAYERS if layer in (self.out, self.down) else 1))

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        q, k, v = (part.unflatten(2, (HEADS, -1)).transpose(1, 2) for part in self.qkv(self.norms[0](x)).chunk(3, 2))
        x = x + self.out(nn.functional.scaled_dot_product_attention(q, k, v, is_causal=True).transpose(1, 2).flatten(2))
        return x + self.down(nn.functional.gelu(self.up(self.norms[1](x))))


class Textbook(nn.Module):
    """GPT-2 without biases: learnt positions, LayerNorm, GELU, and a head that is tied to the embedding."""

    def __init__(self, vocab_size: int) -> None:
        super().__init__()
        self.tokens, self.positions = (nn.Parameter(0.02 * torch.randn(rows, WIDTH)) for rows in (vocab_size, WINDOW))
        self.body = nn.Sequential(*(TextbookBlock() for _ in range(LAYERS)), nn.LayerNorm(WIDTH, bias=False))

    def forward(self, tokens: torch.Tensor) -> torch.Tensor:
        return self.body(nn.functional.embedding(tokens, self.tokens) + self.positions) @ self.tokens.T


def textbook_to_loss(options: argparse.Namespace, seed: int) -> tuple[float, int, float]:
    """The seconds, the steps and the loss when it first reaches the target, or else at its end."""
    torch.manual_seed(seed)
    texts = [np.fromfile(options.data / name, np.uint8) for name in ("train.txt", "valid.txt")]
    device, alphabet = default_device(), np.unique(np.concatenate(texts))  # its vocabulary is only the text's own
    train, valid = (torch.from_numpy(alphabet.searchsorted(text)).to(device) for text in texts)
    model, precision = Textbook(len(alphabet)).to(device), Precision(options.precision, device)
    groups = [
        {"params": [p for p in model.parameters() if p.ndim == axes], "weight_decay": decay}
        for axes, decay in ((2, 0.1), (1, 0.0))
    ]
    optimizer, windows = torch.optim.AdamW(groups, betas=(0.9, 0.99), fused=True), train.unfold(0, WINDOW + 1, 1)

    def advance(first: int) -> None:
        for number in range(first, first + VALIDATE_EVERY):
            falling = cosine(1e-3, 1e-4, (number - TEXTBOOK_WARMUP) / (TEXTBOOK_STEPS - TEXTBOOK_WARMUP))
            for group in optimizer.param_groups:
                group["lr"] = min(1e-3 * (number + 1) / (TEXTBOOK_WARMUP + 1), falling)
            rows = windows[torch.randint(len(windows), (BATCH,), device=device)]
            step(model, optimizer, precision, rows[:, :-1], rows[:, 1:])

    took, loss, held_out = 0.0, math.inf, valid.unfold(0, WINDOW + 1, WINDOW)
    for first in range(0, TEXTBOOK_STEPS, VALIDATE_EVERY):
        took += seconds(partial(advance, first))
        if first >= TEXTBOOK_STEPS // 2:
            with torch.no_grad():
                logits = torch.cat([model(rows[:, :-1]) for rows in held_out.split(64)])
            if (loss := nn.functional.cross_entropy(logits.mT, held_out[:, 1:]).item()) <= options.loss:
                break
    return took, first + VALIDATE_EVERY, loss


def ours_to_loss(options: argparse.Namespace, seed: int) -> tuple[float, int, float]:
    with training(options, f"{SMALL} {options.flags} --seed {seed}") as ours:
        took = seconds(ours.epoch)
        loss = ours.task.evaluate(ours.run, ours.precision, "val", ours.task.model)["loss"]
        return took if loss <= options.loss else math.inf, ours.run.progress.global_step, loss


def time_to_loss(options: argparse.Namespace) -> dict[str, float]:
    """Validation is outside the time. A miss counts for us as never, and for the textbook model as a hit at its end."""
    ways = {"ours": ours_to_loss, "textbook": textbook_to_loss}
    times: dict[str, list[float]] = {name: [] for name in ways}
    for seed in SEEDS:
        for name in sorted(ways, reverse=seed % 2 == 0):
            took, steps, loss = ways[name](options, seed)
            times[name].append(took)
            print(f"{name}, seed {seed}: a loss of {loss:.3f} after {steps:,} steps and {took:.1f} s", flush=True)
    ratio = median(times["ours"]) / median(times["textbook"])
    return {"time_to_loss_vs_textbook": ratio} if math.isfinite(ratio) else {}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--data", type=Path, help="Tiny Shakespeare's train.txt and valid.txt; without it, only the loop's speed")
    add("--loss", type=float, default=1.88, help="the validation loss to reach")
    add("--flags", default="--optimizer muon --lr 0.008 --epoch-tokens 230400", help="ours, for the time to that loss")
    add("--precision", choices=("fp32", "bf16"), default="fp32", help="of all loops")
    add("--default-size", action="store_true", help="time the loop on the model of 162M parameters")
    add("--steps", type=int, default=10, help="in a round of the loop's speed; SOAP refreshes every 10")
    add("--rounds", type=int, default=100)
    options = parser.parse_args()
    logging.disable(logging.INFO)
    print_hardware(default_device())
    with tempfile.TemporaryDirectory() as scratch:
        has_text, options.data = bool(options.data), options.data or Path(scratch)
        names = ("train.bin", "val.bin") if options.default_size else ("train.txt", "valid.txt")
        for seed, name in enumerate(() if has_text else names):
            (options.data / name).write_bytes(np.random.default_rng(seed).integers(0, 128, 2**21, np.uint8).tobytes())
        print_ratios(**loop_speed(options), **(time_to_loss(options) if has_text else {}))


if __name__ == "__main__":
    main()
