"""train_imagenet.py, noting in the folder $SAMPLES_DIR which samples reach each rank's steps."""

import os
import sys
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[2]))

from dataclasses import replace

import numpy as np
import torch

import train_imagenet
from common.data.sources import splits
from common.run.loop import Run


def main():
    open_train_folder, steps, true_labels = splits.open_train_folder, Run.steps, []

    def open_with_samples_as_labels(root, world):
        folder = open_train_folder(root, world)
        true_labels.append(torch.from_numpy(folder.index.labels).long())
        return replace(folder, index=replace(folder.index, labels=np.arange(len(folder.index))))

    def recorded_steps(run, *arguments):
        for step, (pixels, samples) in steps(run, *arguments):
            with Path(os.environ["SAMPLES_DIR"], f"epoch{step.epoch}-rank{run.world.rank}").open("a") as file:
                print(*samples.tolist(), file=file)
            yield step, (pixels, true_labels[0][samples])

    splits.open_train_folder, Run.steps = open_with_samples_as_labels, recorded_steps
    train_imagenet.main()


if __name__ == "__main__":
    main()
