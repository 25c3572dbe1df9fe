"""What a run says when it stops early."""

from pathlib import Path

from common.base.signals import Stop
from common.run.settings import RunSettings


def stop_message(reason: Stop, settings: RunSettings, folder: Path, step: int, *, has_saved: bool) -> str:
    if settings.evaluate:
        return f"Stopped by {reason.cause}."
    saved = "and saved " if has_saved else ""
    where = f", with --output-dir {folder}" if settings.test and settings.output_dir is None else ""
    to_the_end = " Without --max-steps it runs to the end." if reason == Stop.NONE else ""
    return (
        f"Stopped by {reason.cause} {saved}at step {step}. Run the same command again to continue{where}.{to_the_end}"
    )
