"""The names that a release's manual and examples show still import."""

from importlib import import_module

DOCUMENTED = {
    "cli": "Parser add_run_flags run_settings add_shared_flags checked_settings open_data build_model build_optimizers "
    "build_sync register_training dependent_defaults build_precision build_recipe scaled_rate learning_rate evaluate "
    "is_second_order UserError path positive_int non_negative_int positive_float probability",
    "run": "start_run Run validate",
    "run.means": "mean_metrics",
    "tasks": "score_models",
    "sync": "data_parallel Sync",
    "sync.gossip": "Gossip",
    "checkpoint": "Values",
    "base.seeding": "sample_draws",
    "data": "ImageData Loader",
    "data.dataset": "DatasetLoader",
    "data.sampler": "Sampler",
    "data.image_data": "LoaderOptions",
    "data.pipeline.crops": "Preprocessing",
    "data.resident": "CIFAR_SIZE CIFAR_STATISTICS open_small_images",
    "optim": "Precision set_lr cosine",
    "optim.muon": "Muon Group",
    "optim.mlbfgs": "MLBFGS BlockMLBFGS",
    "optim.kfac": "KFAC",
    "models.trained": "load_model",
    "models.lowrank": "merge_factors",
    "models.lowrank_models": "load_lowrank_model",
    "models.size": "model_size",
    **{f"tools.{tool}": "main" for tool in ("check_data", "new_paper", "pack", "predict", "report")},
}


def test_every_documented_name_imports():
    pairs = [(f"common.{module}", name) for module, names in DOCUMENTED.items() for name in names.split()]
    assert [(module, name) for module, name in pairs if not hasattr(import_module(module), name)] == []
