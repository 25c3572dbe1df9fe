"""The smallest script that resumes mid-epoch: tell a noisy wave's frequency from 64 readings of it.

torchrun --nproc_per_node=2 examples/minimal.py --epochs 10
"""

import sys
from pathlib import Path

sys.path.append(str(Path(__file__).resolve().parents[1]))  # a copy that lies beside common/ needs no such line

import torch
from torch import nn

from common import cli
from common.data.dataset import DatasetLoader
from common.optim import cosine, set_lr
from common.run import start_run
from common.run.means import mean_metrics
from common.sync import data_parallel


class Waves(torch.utils.data.Dataset):
    def __init__(self, count: int) -> None:
        self.frequencies = torch.linspace(1, 5, count)

    def __len__(self) -> int:
        return len(self.frequencies)

    def __getitem__(self, index: int) -> dict[str, torch.Tensor]:
        # Draw freely: the loader seeds the generators for each sample.
        turns = self.frequencies[index] * torch.linspace(0, 1, 64) + torch.rand(1)
        return {"wave": torch.sin(2 * torch.pi * turns) + 0.2 * torch.randn(64), "hz": self.frequencies[index]}


parser = cli.Parser("minimal", __doc__)
parser.add_argument("--lr", type=float, default=0.01, help="peak rate")
cli.add_run_flags(parser, epochs=10, batch_size=32)
args = parser.parse()

with start_run(cli.run_settings(parser, args, "mlp")) as run:
    train = DatasetLoader(Waves(2000), args.batch_size, run.world, seed=args.seed, workers=args.workers)
    val = DatasetLoader(Waves(301), args.batch_size, run.world, train=False)
    model = nn.Sequential(nn.Linear(64, 128), nn.ReLU(), nn.Linear(128, 1), nn.Flatten(0)).to(run.world.device)
    parallel = data_parallel(model, run.world, deterministic=args.deterministic)
    optimizer = torch.optim.AdamW(model.parameters())

    run.register(model=model, optimizer=optimizer)  # saved in every checkpoint, and restored here
    run.keep_best("mae", "min")
    run.begin(data=train.fingerprint)
    for epoch in run.epochs():
        for step, batch in run.steps(train):  # after a resume, this starts in the middle of the epoch
            set_lr(optimizer, lr := cosine(args.lr, 0, (epoch + step.index / step.per_epoch) / args.epochs))
            loss = nn.functional.mse_loss(parallel(batch["wave"]), batch["hz"])
            (loss * step.weight).backward()  # the weight corrects for a short last batch
            run.wait_for_snapshot()  # a checkpoint may still be reading the weights
            optimizer.step()
            optimizer.zero_grad()
            run.end_step(loss, lr)  # logs, and saves or stops when it is time
        run.end_epoch(mean_metrics(run, model, val, lambda batch: {"mae": (model(batch["wave"]) - batch["hz"]).abs()}))
