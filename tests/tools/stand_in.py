"""Writes a finished run folder at once, without torch. Its loss is a function of the exponents of --a and --b."""

import argparse
import json
import math
import sys
from pathlib import Path

LOSSES = {
    "bowl": lambda i, j: (i - 2.2) ** 2 + (j + 0.9) ** 2 / 2,
    "slope": lambda i, j: j**2 - i,
    "cliff": lambda i, j: None if i > 0 else j**2 - i,
    "null": lambda i, j: None if i > 0 else j**2 - i,
    "hopeless": lambda i, j: None,
}

parser = argparse.ArgumentParser()
parser.add_argument("--a", type=float, default=1.0)
parser.add_argument("--b", type=float, default=1.0)
parser.add_argument("--loss", default="bowl")
parser.add_argument("--split", default="test")
parser.add_argument("--epochs", type=int, default=1)
parser.add_argument("--seed", type=int)
parser.add_argument("--output-dir", type=Path)
parser.add_argument("--omit", default="")
parser.add_argument("--allow-edits", action="store_true")
args = parser.parse_args()

i, j = round(math.log2(args.a)), round(math.log2(args.b))
with open("started.jsonl", "a") as file:
    print(json.dumps([args.seed, i, j]), file=file)
loss, place = LOSSES[args.loss](i, j), {"epoch": args.epochs - 1, "global_step": 1, "elapsed": 2}
lines = [{"event": "train", **place, "loss": 1, "samples_per_s": 1, "data_wait_s": 0, "position": 1}]
lines += [{"event": "val", **place, "loss": loss if loss is None else loss + args.seed}]
if loss is None and args.loss != "null":
    lines[1] = {"event": "diverged", **place}
flags = {name: value for name, value in vars(args).items() if name not in ("output_dir", "split")}
config = json.loads(Path("config.json").read_text())
config |= {"flags": flags, "command": sys.argv, "val_fingerprint": args.split, "has_test": args.omit == "test"}
args.output_dir.mkdir(exist_ok=True)
(args.output_dir / "config.json").write_text(json.dumps(config))
(args.output_dir / "metrics.jsonl").write_text("".join(json.dumps(line) + "\n" for line in lines))
if args.omit != "weights":
    (args.output_dir / "weights.pt").touch()
