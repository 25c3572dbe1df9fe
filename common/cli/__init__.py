"""From flags to objects. Below this folder nothing reads a flag by its name."""

from common.base.errors import UserError
from common.cli.flags import add_run_flags, build_precision, run_settings
from common.cli.images import build_model, evaluate, head_size, new_model, open_data, place_model
from common.cli.inherited import load_first_weights
from common.cli.optimizers import add_optimizer_flags, build_optimizers, is_second_order, schedule_kfac
from common.cli.parser import (
    BOOL,
    Parser,
    boolean,
    non_negative_float,
    non_negative_int,
    path,
    positive_float,
    positive_int,
    probability,
)
from common.cli.recipe import (
    Recipe,
    Schedule,
    build_recipe,
    dependent_defaults,
    follows_papers_schedule,
    learning_rate,
    scaled_rate,
    wsd_fraction,
)
from common.cli.shared import add_shared_flags, checked_settings, finish_test
from common.cli.sync import add_sync_flags, build_sync, register_training
