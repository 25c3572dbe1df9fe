"""From flags to objects. Below this folder nothing reads `args`."""

from common.base.errors import UserError
from common.cli.first_weights import load_first_weights
from common.cli.flags import add_run_flags, build_precision, faster_loading, run_settings, save_policy
from common.cli.images import build_model, evaluate, head_size, new_model, open_data, place_model
from common.cli.optimizers import build_optimizers, diagnostics, gradient_norm, is_second_order, schedule_kfac
from common.cli.own import own_data
from common.cli.parser import (
    BOOL,
    Parser,
    Spelling,
    boolean,
    non_negative_float,
    non_negative_int,
    path,
    positive_float,
    positive_int,
    probability,
)
from common.cli.presets import ADAMW_LR, WARMUP_EPOCHS, dependent_defaults, finish_test
from common.cli.recipe import (
    Recipe,
    Schedule,
    build_recipe,
    build_schedule,
    follows_papers_schedule,
    learning_rate,
    scaled_rate,
)
from common.cli.shared import add_shared_flags, checked_settings
from common.cli.sync import GOSSIP_FLAGS, build_sync, register_training

# fmt: off
__all__ = [
    "ADAMW_LR", "BOOL", "GOSSIP_FLAGS", "WARMUP_EPOCHS", "Parser", "Recipe", "Schedule", "Spelling", "UserError",
    "add_run_flags", "add_shared_flags", "boolean", "build_model", "build_optimizers", "build_precision",
    "build_recipe", "build_schedule", "build_sync", "checked_settings", "dependent_defaults", "diagnostics", "evaluate",
    "faster_loading", "finish_test", "follows_papers_schedule", "gradient_norm", "head_size", "is_second_order",
    "learning_rate", "load_first_weights", "new_model", "non_negative_float", "non_negative_int", "open_data",
    "own_data", "path", "place_model", "positive_float", "positive_int", "probability", "register_training",
    "run_settings", "save_policy", "scaled_rate", "schedule_kfac",
]
# fmt: on
