"""The GPT and the tokens that the flags of --dataset text ask for."""

import argparse
import math
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import nn

from common.base.errors import UserError
from common.base.layers import head_of, matches
from common.checkpoint.weights import Weights
from common.cli.inherited import config_of_weights, load_first_weights
from common.cli.lowrank import make_plan
from common.cli.own import named_callable
from common.data.tokens import EvaluationWindows, TokenFile, TrainingWindows, Windows, find_token_files, fingerprint
from common.models.classifiers import build_own, is_own_model
from common.models.finetuning import freeze
from common.models.lowrank import factorize, factorized_names
from common.models.lowrank_models import Architecture
from common.models.size import count_parameters, model_size
from common.models.transformer import GPT
from common.run.loop import Run
from common.run.settings import require_same_labels
from common.tasks.next_token import NextTokenTask, require_causal_logits

GPT2_VOCABULARY = 50_304  # its 50,257 tokens, rounded up to a multiple of 64
_KFAC_OUTPUTS = 20_000  # K-FAC holds several square matrices of a layer's outputs, of 1.6 GB each at this size


def open_gpt(args: argparse.Namespace, run: Run, root: Path) -> NextTokenTask:
    """With its model at its first weights."""
    world, length = run.world, args.num_steps
    files, details = _find_tokens(args, root)
    vocab_size, windows = details["vocab_size"], Windows(files["train"], length, details["vocab_size"])
    held_out = {
        split: EvaluationWindows(Windows(some, length, vocab_size, args.val_tokens), args.batch_size, world)
        for split, some in files.items()
        if split != "train"
    }
    details["epoch_tokens"] = args.epoch_tokens or windows.targets
    seed = None if details["token_kind"] == "shards" else args.seed
    train = TrainingWindows(windows, details["epoch_tokens"], args.batch_size, world, seed)
    data, details["val_fingerprint"] = world.from_main(lambda: _fingerprints(files))
    run.start_over_unless_on(data, details)

    example = torch.from_numpy(windows.read(np.arange(1))[:, :-1]).to(world.device)
    _require_same_meaning(args, run, details)
    model = _build_model(args, run, vocab_size, example)
    run.record(**model_size(model))
    run.keep_best("loss", "min")
    if not args.evaluate:
        tokens, batches = details["epoch_tokens"] * args.epochs, args.accum_steps * args.nsteps_update
        run.say(
            f"Data: {windows.targets:,} training and {held_out['val'].windows.targets:,} validation tokens, of a "
            f"vocabulary of {vocab_size:,}. The run takes {tokens:,} tokens in "
            f"{math.ceil(train.sampler.steps_per_epoch / batches) * args.epochs:,} steps: "
            f"{tokens / windows.targets:.3g} passes, and {tokens / count_parameters(model):.3g} for each parameter."
        )
    return NextTokenTask(model, train, held_out, data, details)


def _find_tokens(args: argparse.Namespace, root: Path) -> tuple[dict[str, list[TokenFile]], dict[str, Any]]:
    """The files of each split, and what config.json says of them."""
    details: dict[str, Any]
    if args.tokens == "words":
        from common.tasks.text import read_corpus

        words, texts = read_corpus(root)
        files = {
            name.replace("valid", "val"): [TokenFile(root / name, "<i8", len(text), held=text.numpy())]
            for name, text in texts.items()
        }
        details = {"token_kind": "words", "vocab_size": len(words), "vocabulary": words}
    else:
        layout, files = find_token_files(root)
        size = 256 if layout == "bytes" else args.vocab_size or GPT2_VOCABULARY
        details = {"token_kind": layout, "vocab_size": size}
    if args.vocab_size not in (None, details["vocab_size"]):
        raise UserError(
            f"--vocab-size is for .bin files, and these {args.tokens} have {details['vocab_size']:,}. Leave it out."
        )
    return files, details


def _fingerprints(files: dict[str, list[TokenFile]]) -> tuple[str, str]:
    for file in (file for split in files.keys() - {"train"} for file in files[split]):
        if any(one.length == file.length and one.digest() == file.digest() for one in files["train"]):
            raise UserError(f"{file.path} is a copy of the training text. Give text that is held out.")
    return fingerprint(files["train"]), fingerprint(files["val"])


def _build_model(args: argparse.Namespace, run: Run, vocab_size: int, example: torch.Tensor) -> nn.Module:
    if is_own_model(args.arch):
        model = build_own(named_callable(args.arch, "--arch"), args.arch, vocab_size, "vocab_size")
        require_causal_logits(model.to(example.device), args.arch, example, vocab_size)
    else:
        model = GPT(vocab_size, args.hidden_size, args.hidden_layers, args.head_size).to(example.device)
    if args.freeze:
        freeze(model, args.freeze)
    is_head_skipped = matches(head := head_of(model), [*args.skip_layers, *(args.freeze or ())])
    if args.optimizer == "kfac" and vocab_size > _KFAC_OUTPUTS and not (is_head_skipped or args.evaluate):
        raise UserError(f"K-FAC cannot hold a head of {vocab_size:,} outputs. Add --skip-layers {head}.")

    architecture = Architecture(args.arch, tuple(args.factorize or ()))
    plan = make_plan(run, model, architecture, args.rank_factor, example) if args.factorize else {}
    run.record(lowrank={"base": args.arch, "layers": {name: factors._asdict() for name, factors in plan.items()}})
    waiting = dict(plan)

    def split_layers(*, decompose: bool = False) -> None:
        factorize(model, waiting, decompose=decompose)
        waiting.clear()

    def prepare(weights: Weights) -> Weights:
        if run.world.from_main(lambda: bool(factorized_names(weights))):
            split_layers()
        return weights

    if not run.is_resumed:
        load_first_weights(args, run.world, model, args.arch, prepare=prepare)
    if waiting:
        split_layers(decompose=run.world.is_main and not run.is_resumed)
        run.world.copy_from_main(model.state_dict().values())
    return model


def _require_same_meaning(args: argparse.Namespace, run: Run, details: dict[str, Any]) -> None:
    """Weights would load at any size of head, and for any words that are as many."""
    config = run.earlier or run.world.from_main(lambda: config_of_weights(args.init_from) if args.init_from else {})
    if "token_kind" not in config:
        return
    if not run.is_resumed:
        require_same_labels(config, details, "The run of these weights")
    sizes = {name: config["flags"][name] for name in ("hidden_size", "hidden_layers", "head_size")}
    if config["flags"]["arch"] == args.arch == "gpt" and any(vars(args)[name] != sizes[name] for name in sizes):
        flags = " ".join(f"--{name.replace('_', '-')} {size}" for name, size in sizes.items())
        raise UserError(f"These weights were trained with {flags}, and mean nothing at other sizes. Give those.")
