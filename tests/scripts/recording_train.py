"""train_imagenet.py, noting in the folder $SAMPLES_DIR which samples reach each rank's steps."""

import os
import sys
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[2]))

from functools import partial

import train_imagenet
from common import cli
from common.run.loop import Run


def main():
    steps = Run.steps

    def recorded_steps(run, *arguments):
        for step, (pixels, labels, samples) in steps(run, *arguments):
            with Path(os.environ["SAMPLES_DIR"], f"epoch{step.epoch}-rank{run.world.rank}").open("a") as file:
                print(*samples.tolist(), file=file)
            yield step, (pixels, labels)

    cli.open_data, Run.steps = partial(cli.open_data, indices=True), recorded_steps
    train_imagenet.main()


if __name__ == "__main__":
    main()
