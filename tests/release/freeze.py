"""Pin a release: `python -m tests.release.freeze CHECKOUT tests/fixtures/COMMIT`.

It runs each command with the code in CHECKOUT, and keeps the run folders as they were when stopped and when finished.
It also copies the examples. A run's config.json has its command, which the tests repeat.
"""

import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

from common.tasks.synthetic import write_image_folders, write_mnist

EVERY_RUN = "--deterministic --device cpu -j 0 -p 1 -b 16 --epochs 2"
SMALL = "--iters 5 --warmup-epochs 1"
TINY = f"{SMALL} -a tiny --image-size 16"
# The ranks, the step at which it stops, and the command. Most have no --output-dir, to pin the default one.
COMMANDS = [
    (1, 7, f"train_imagenet.py --data images {TINY} --precision auto --momentum 0 --lr 1"),
    (1, 7, f"train_imagenet.py --data images {TINY} --optimizer kfac --kfac-update-freq 2 --skip-layers 3 6"),
    (1, 7, f"train_imagenet.py --data images {TINY} --amp --opt-level O1 --momentum 0 --lr 1 --output-dir runs/amp"),
    (1, 7, f"train_lowrank.py images {TINY} --factorize 3 6 --fr-warmup-epoch 1"),
    (2, 7, f"train_gossip.py --data mnist --dataset mnist {SMALL} -a lr --all-reduce --overwrite-checkpoints False"),
    (
        2,
        7,
        f"train_gossip.py --data mnist --dataset mnist {SMALL} -a lr --recipe standard --sync diloco --local-steps 2",
    ),
    (1, 7, f"trainer_multi.py --data-dir mnist --dataset mnist {SMALL} --dnn lr --optimizer ADAM"),
    (
        1,
        7,
        f"trainer_multi.py --data-dir images --dataset cifar10 {SMALL} --dnn tiny --optimizer KFAC "
        "--kfac-update-freq 2 --skip-layers 3 6 --momentum 0 --fp16 --logdir runs/logdir",
    ),
    (1, 245, "examples/minimal.py -p 50"),
    (1, 75, "examples/fast_cifar.py --data images --width 8 -p 20"),
    (1, 7, f"examples/distill.py --data images {TINY} --teacher runs/amp/best.pt --momentum 0 --lr 1"),
]


def write_data(folder):
    """What the commands name."""
    write_image_folders(folder / "images")
    (folder / "mnist").mkdir()
    write_mnist(folder / "mnist")


def launch(checkout, folder, ranks, command):
    script, *flags = command.split()
    torchrun = ["-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1", f"--nproc-per-node={ranks}"]
    words = [sys.executable, *(torchrun if ranks > 1 else []), checkout / script, *EVERY_RUN.split(), *flags]
    env = os.environ | {"PYTHONPATH": str(checkout), "GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1"}
    subprocess.run(words, cwd=folder, env=env, check=True)


def keep(runs, place):
    """Without what holds the host's name, and with only the newest checkpoint."""
    shutil.copytree(runs, place, ignore=shutil.ignore_patterns(".lock", "tensorboard"))
    for folder in place.glob("**/checkpoints"):
        newest = max(path.name for path in folder.iterdir()).partition(".")[0]
        for path in folder.iterdir():
            if not path.name.startswith(newest):
                path.unlink()


def main():
    checkout, fixtures = (Path(word).resolve() for word in sys.argv[1:])
    shutil.copytree(checkout / "examples", fixtures / "examples", ignore=shutil.ignore_patterns("__pycache__"))
    with tempfile.TemporaryDirectory() as scratch:
        write_data(folder := Path(scratch))
        for ranks, steps, command in COMMANDS:
            launch(checkout, folder, ranks, f"{command} --max-steps={steps}")
        keep(folder / "runs", fixtures / "stopped/runs")
        for ranks, _, command in reversed(COMMANDS):  # the student ends before its teacher goes on
            launch(checkout, folder, ranks, command)
        keep(folder / "runs", fixtures / "finished/runs")


if __name__ == "__main__":
    main()
