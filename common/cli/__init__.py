"""From flags to objects. Below this folder nothing reads `args`."""

from common.cli.flags import (
    add_common_flags,
    add_speed_flags,
    batch_dtype,
    build_precision,
    loader_options,
    open_images,
    preprocessing,
    run_settings,
    save_policy,
    speed_settings,
    uses_channels_last,
)

__all__ = [
    "add_common_flags",
    "add_speed_flags",
    "batch_dtype",
    "build_precision",
    "loader_options",
    "open_images",
    "preprocessing",
    "run_settings",
    "save_policy",
    "speed_settings",
    "uses_channels_last",
]
