"""Keeps a run recoverable: restores registered state, and has all ranks save or stop on the same step."""

import logging
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

import torch

from common.base.distributed import World
from common.base.signals import Stop, StopRequests
from common.checkpoint.agreement import Agreement
from common.checkpoint.checkfreq import Checkpointer
from common.checkpoint.pacing import Pacer, SavePolicy
from common.checkpoint.state import Stateful, load_into, map_tensors, require_equal_on_all_ranks
from common.checkpoint.store import Restored, checkpoint_name
from common.run.progress import Progress

log = logging.getLogger(__name__)


class Keeper:
    """`report(epoch, global_step, figures)` is called for each checkpoint once it is on the disk."""

    def __init__(
        self,
        folder: Path,
        world: World,
        policy: SavePolicy,
        stops: StopRequests,
        report: Callable[[int, int, dict[str, float]], None],
        companion: Path | None,
    ) -> None:
        self.pacer = Pacer(policy)
        self.checkpointer = Checkpointer(world, blocking=policy.blocking, companion=companion)
        self.restored: Restored | None = None
        self.saved_at: tuple[int, int] | None = None  # the epoch and global step of the last save
        self._folder, self._world, self._stops, self._report = folder, world, stops, report
        self._policy = policy
        self._agreement = Agreement(world, 3)
        self._is_pending = self._has_saved = False

    def new_names(self, names: Iterable[str]) -> list[str]:
        return [
            name for name in names if name not in self.checkpointer.shared and name not in self.checkpointer.per_rank
        ]

    def find(self, name: str) -> Stateful | None:
        return self.checkpointer.shared.get(name, self.checkpointer.per_rank.get(name))

    def register(self, objects: dict[str, Stateful], *, per_rank: bool) -> None:
        first_time = self.new_names(objects)
        self.checkpointer.register(objects, per_rank=per_rank)
        if self.restored is None:
            return
        file = self.restored.own if per_rank else self.restored.shared
        for name, owner in objects.items():
            if name not in first_time:  # an object that takes another's place
                continue
            if file and name in file["state"]:
                load_into(owner, file["state"][name], self.restored.path)
            else:
                log.warning(f"{self.restored.path.name} has no {name!r} for these ranks, so it starts afresh.")

    def optimizer_bytes(self) -> int:
        """Of this rank's optimizers and preconditioners."""
        sizes = []
        for name, owner in {**self.checkpointer.shared, **self.checkpointer.per_rank}.items():
            if hasattr(owner, "memory_bytes"):
                sizes.append(owner.memory_bytes())
            elif isinstance(owner, torch.optim.Optimizer) or name == "optimizer_attributes":
                map_tensors(owner.state_dict(), lambda _, t: sizes.append(t.numel() * t.element_size()), f"/{name}")
        return sum(sizes)

    def require_one_model(self) -> None:
        if self._world.size > 1 and isinstance(model := self.checkpointer.shared.get("model"), torch.nn.Module):
            require_equal_on_all_ranks({"model": model}, {"model": model.state_dict()}, self._world)

    def poll(self, *, may_save: bool) -> tuple[Stop, bool]:
        """Whether to stop, and whether a tuned save is due. All ranks get the same answer from the same call."""
        has_failed = self._is_pending and self.checkpointer.has_failed
        if self._is_pending and not (self.checkpointer.is_writing or self.checkpointer.has_failed):
            self.finish()
        # Rank 0 does the writing, so its timings count.
        wish = may_save and self._world.is_main and self.pacer.wants_tuned_save()
        reason = self._stops.reason
        stop, save, has_failed_anywhere = self._agreement.poll(reason, wish, has_failed)
        if has_failed_anywhere:
            self.checkpointer.finish()  # raises the failure on every rank
        return reason if self._world.size == 1 else Stop(stop), may_save and bool(save)

    def save(self, progress: Progress, header: dict[str, Any], loss: torch.Tensor | None, *, mid_epoch: bool) -> None:
        place = (progress.epoch, progress.global_step)
        if self.saved_at == place:
            return
        self.finish()
        is_kept = self._policy.keep_epochs and progress.position == 0
        path = self._folder / checkpoint_name(*place, self._policy.prefix, is_kept)
        # Comparing the ranks makes the host wait for the GPU, which the later saves within an epoch do without.
        self.checkpointer.save(path, header, loss, compare_ranks=not (mid_epoch and self._has_saved))
        self.saved_at, self._is_pending, self._has_saved = place, True, True
        self.pacer.save_started(between_steps=mid_epoch)

    def finish(self) -> None:
        """Wait until the last save is on the disk."""
        if not self._is_pending:
            return
        self._is_pending = False
        report = self.checkpointer.finish()
        self.pacer.save_ended(report)
        if report and self.saved_at:
            figures = {"stall_s": report.stall_s, "write_s": report.write_s, "interval": self.pacer.interval}
            self._report(*self.saved_at, figures)
        else:
            self.saved_at = None  # the save was dropped

    def close(self) -> None:
        self.finish()
        self._agreement.close()
