"""What `merging` plans from: when each gradient is ready, and how long an all-reduce takes."""

import time
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from statistics import median
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.utils._pytree import tree_leaves, tree_map_only

from common.base.distributed import World
from common.sync.merging import MIB, Link, fit_link

_WARM_PASSES, _TIMED_PASSES, _TIMED_ALL_REDUCES = 3, 10, 5


def time_gradients(
    model: nn.Module, inputs: Sequence[Any], named_inputs: Mapping[str, Any], world: World
) -> tuple[dict[str, float], float]:
    """The seconds into the backward pass at which each gradient is ready, in rank 0's order, and those of both passes.

    Each is the slowest rank's median. It spoils `model`, so give it a copy.
    """
    mark, between = _clock(world.device)
    marks: dict[str, Any] = {}
    trained = {name: parameter for name, parameter in model.named_parameters() if parameter.requires_grad}
    for name, parameter in trained.items():
        parameter.register_post_accumulate_grad_hook(partial(lambda name, _: marks.update({name: mark()}), name))
    for layer in model.modules():
        if isinstance(layer, nn.RNNBase):
            layer.flatten_parameters()  # a copy's lie apart, which cuDNN would mend in every call

    passes: list[tuple[dict[str, float], float]] = []
    with torch.random.fork_rng([world.device] if world.device.type == "cuda" else []):
        for _ in range(_WARM_PASSES + _TIMED_PASSES):
            own, own_named = tree_map_only(torch.Tensor, lambda each: each.detach().clone(), (inputs, named_inputs))
            marks.clear()
            model.zero_grad()
            torch.clear_autocast_cache()
            world.barrier()
            started = mark()
            outputs = [each for each in tree_leaves(model(*own, **own_named)) if getattr(each, "requires_grad", False)]
            with torch.autocast(world.device.type, enabled=False):
                loss = torch.stack([output.float().square().mean() for output in outputs]).sum()
                turned = mark()
                loss.backward()
            ended = mark()
            # One without a gradient counts as ready last.
            passes.append(
                ({name: between(turned, marks.get(name, ended)) for name in trained}, between(started, ended))
            )
    timed = passes[_WARM_PASSES:]
    medians = {name: median(ready[name] for ready, _ in timed) for name in {**marks, **trained}}
    of_ranks = world.gather((medians, median(total for _, total in timed)))
    return {name: max(ready[name] for ready, _ in of_ranks) for name in of_ranks[0][0]}, max(t for _, t in of_ranks)


def time_link(most_bytes: int, dtype: torch.dtype, world: World) -> Link:
    """On DDP's own group and device. Bytes are those of the fp32 gradients, which travel as `dtype`."""
    mark, between = _clock(world.device)
    sizes: list[int] = []
    seconds: list[float] = []
    size = 4096
    while len(sizes) < 3 or (size <= min(most_bytes, 64 * MIB) and seconds[-1] <= 1):
        message = torch.zeros(size // 4, dtype=dtype, device=world.device)
        dist.all_reduce(message)
        between(mark(), mark())  # waits for the GPU
        world.barrier()
        started = mark()
        for _ in range(_TIMED_ALL_REDUCES):
            dist.all_reduce(message)
        seconds.append(max(world.gather(between(started, mark()))) / _TIMED_ALL_REDUCES)
        sizes.append(size)
        size *= 4
    return fit_link(sizes, seconds)


def _clock(device: torch.device) -> tuple[Callable[[], Any], Callable[[Any, Any], float]]:
    """A mark in time that never waits for a GPU, and the seconds between two, which does."""
    if device.type != "cuda":
        return time.perf_counter, lambda first, second: second - first

    def mark() -> torch.cuda.Event:
        (event := torch.cuda.Event(enable_timing=True)).record()
        return event

    def between(first: torch.cuda.Event, second: torch.cuda.Event) -> float:
        second.synchronize()
        return first.elapsed_time(second) / 1000

    return mark, between
