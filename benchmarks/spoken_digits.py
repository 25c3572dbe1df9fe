"""Write a speech data set for `trainer_multi.py --dataset an4`: digits that espeak-ng speaks.

The validation voices are not among the training voices.
"""

import argparse
import random
import subprocess
from pathlib import Path

DIGITS = ("zero", "one", "two", "three", "four", "five", "six", "seven", "eight", "nine")
VOICES = {"train": ("m1", "m2", "m3", "m4", "m5", "m6", "f1", "f2", "f3", "f4"), "val": ("m7", "f5")}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="a new folder")
    parser.add_argument("--utterances", type=int, default=1000, help="for training; validation gets a tenth")
    args, draws = parser.parse_args(), random.Random(0)
    args.folder.mkdir(parents=True)
    for split, count in (("train", args.utterances), ("val", args.utterances // 10)):
        names = [f"{split}{number}" for number in range(count)]
        for name in names:
            text = " ".join(draws.choices(DIGITS, k=draws.randint(2, 4)))
            voice = [
                "-v",
                f"en-us+{draws.choice(VOICES[split])}",
                "-s",
                draws.randint(150, 200),
                "-p",
                draws.randint(30, 70),
            ]
            subprocess.run(["espeak-ng", "-z", *map(str, voice), "-w", args.folder / f"{name}.wav", text], check=True)
            (args.folder / f"{name}.txt").write_text(text)
        (args.folder / f"an4_{split}_manifest.csv").write_text("".join(f"{name}.wav,{name}.txt\n" for name in names))


if __name__ == "__main__":
    main()
