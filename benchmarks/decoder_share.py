"""The share of a batch that DALI gives to the GPU's JPEG hardware, in a launch that resumes on a short batch.

It is counted in the decoder's own log, which names each image that is decoded in software. It fails if a GPU has that
hardware, and the share is far from DALI's default.
"""

import sys
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

import argparse
import os
import re
import tempfile
from contextlib import closing

from benchmarks.harness import default_device, link_photos, print_hardware, print_ratios
from common.base.distributed import World
from common.data.image_data import LoaderOptions
from common.data.images import image_loader
from common.data.pipeline.crops import Preprocessing
from common.data.pipeline.feeder import Feeder
from common.data.sampler import Sampler
from common.data.sources.folders import Folder
from tests.testbed.jobs import Job

BATCH = 256
SOUND_SHARES = (0.5, 0.95)  # around DALI's `hw_decoder_load`; at 1, the log has changed its words


def decode(folder: Path) -> None:
    world = World(device=default_device())
    feeder = Feeder(Folder(folder, world).images(), Sampler(BATCH + 1, BATCH), Preprocessing())
    with closing(image_loader(feeder, world, LoaderOptions(BATCH, dali=True))) as loader:
        for epoch, start in ((0, BATCH), (1, 0)):
            list(loader.epoch(epoch, start))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, required=True, help="a folder with JPEG photos")
    args = parser.parse_args()
    os.environ["DALI_NVIMGCODEC_LOG_LEVEL"] = "5"
    with tempfile.TemporaryDirectory() as scratch:
        link_photos(args.data, Path(scratch), BATCH + 1)
        log = Job(decode, [Path(scratch)]).succeed()

    batches = re.split(r"\] decode num_samples=(\d+)", log)
    of_full_batch = dict(zip(batches[1::2], batches[2::2], strict=True))[str(BATCH)]  # the last one of that size
    in_hardware = BATCH - len(set(re.findall(r"_decoder (?:process|decode) #(\d+)", of_full_batch)))
    has_hardware = "HW decoder not supported" not in log
    print_hardware(default_device())
    print(f"The JPEG hardware decodes {in_hardware} of {BATCH} images{'' if has_hardware else ': there is none'}.")
    least, most = SOUND_SHARES if has_hardware else (0, 0)
    print_ratios(hardware_share=in_hardware / BATCH)
    sys.exit(not least <= in_hardware / BATCH <= most)


if __name__ == "__main__":
    main()
