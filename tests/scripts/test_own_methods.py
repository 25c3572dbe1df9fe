"""--optimizer FILE.py:NAME and --sync FILE.py:NAME, and the settings of the built-in baselines."""

import json
import shutil
from pathlib import Path

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from common import cli
from common.base.distributed import World
from common.cli.own_methods import parse_value
from common.optim import set_lr
from common.tools import report
from examples.top_k import TopK
from tests.helpers import assert_same_weights, events, imagenet_flags, only_error, parse_args, weights
from tests.scripts import own_methods
from tests.scripts.test_combinations import assert_resumes_bit_equal
from tests.scripts.test_own import needs_timm
from tests.testbed.jobs import ROOT, Job

OWN, LION, TOP_K = Path(own_methods.__file__), ROOT / "examples/lion.py", ROOT / "examples/top_k.py"
SHORT = ["--image-size", 8, "-b", 8, "--iters", 4, "--warmup-epochs", 0, "--deterministic", "-p", 1]
SCALARS = st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False, allow_infinity=False) | st.text()


@pytest.fixture
def job(few_images, tmp_path):
    def start(name, *flags, ranks=3):
        return Job("train_imagenet.py", imagenet_flags(few_images, tmp_path / name, *SHORT, *flags), ranks)

    return start


@given(st.recursive(SCALARS, lambda inner: st.lists(inner) | st.lists(inner).map(tuple), max_leaves=6))
def test_a_literal_is_its_value(value):
    assert repr(parse_value(repr(value))) == repr(value)


@given(st.text("01.e-+*/(),'[]_ af", max_size=8))
def test_any_text_is_refused_or_can_be_recorded(text):
    try:
        json.dumps(parse_value(text))
    except ValueError as error:
        assert error.args == (text,)


def test_values_as_people_type_them():
    typed = {"false": False, "TRUE": True, "0.9,0.99": (0.9, 0.99), "1e-8": 1e-8, "-1": -1, "lamb": "lamb"}
    typed |= {"none": None, "inf": float("inf"), "../a-b/c.pt": "../a-b/c.pt", "'1'": "1", "[a,b]": ["a", "b"]}
    assert {text: parse_value(text) for text in typed} == typed
    for text in ("", "1/3", "2**3", "1e-8x", ".5x", "(0.9,", "print(1)", "__import__('os')", "{1}", "1j", "b'a'"):
        with pytest.raises(ValueError):
            parse_value(text)


def test_the_order_and_spelling_of_keywords_make_no_other_run_and_the_rate_is_the_signatures():
    words = (["alpha=.5", "centered=true"], ["centered=True", "alpha=0.1", "--optimizer-args", "alpha=0.50"])
    parsed = [parse_args(["--optimizer", "torch.optim:RMSprop", "--optimizer-args", *each]) for each in words]
    assert parsed[0][-1].default_output_dir == parsed[1][-1].default_output_dir
    assert parse_args(["--optimizer", "torch.optim:Adadelta", "--dataset", "ptb"], "trainer_multi")[0].lr == 1


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        ("--optimizer lion", "or your own as FILE.py:NAME"),
        ("--sync topk", "or your own as FILE.py:NAME"),
        ("--optimizer nowhere.py:Lion", "no Python file"),
        (f"--sync {TOP_K}", "names no function"),
        (f"--optimizer {LION}:lion", "functions or classes: Lion"),
        (f"--optimizer {LION}:Lion --optimizer-args beta=0.9", "takes no keyword beta. Did you mean betas?"),
        (f"--optimizer {LION}:Lion --optimizer-args betas=2,2", "betas must be two numbers"),
        (f"--optimizer {LION}:Lion --optimizer-args betas=0.9 0.99", "expected KEY=VALUE"),
        (f"--optimizer {LION}:Lion --optimizer-args betas=1/3", "is not evaluated"),
        (f"--optimizer {LION}:Lion --optimizer-args lr=0.1", "Give --lr"),
        (f"--optimizer {LION}:Lion --betas 0.9 0.9", "--optimizer-args KEY=VALUE"),
        ("--optimizer torch.optim:SGD --momentum 0.9", "--optimizer-args KEY=VALUE"),
        ("--optimizer torch.optim:Rprop", "give --weight-decay 0"),
        ("--optimizer torch.optim:LBFGS --wd 0", "closure"),
        ("--optimizer torch.optim:Optimizer", "give --lr"),
        (f"--optimizer {OWN}:number", "gives a int"),
        (f"--optimizer {OWN}:flattening --backbone-lr-factor 0.1", "drops the `lr` of its groups"),
        ("--optimizer adamw --optimizer-args eps=1", "it is for --optimizer FILE.py:NAME"),
        ("--betas 0.9 0.9", "--betas would have no effect under sgd"),
        ("--optimizer adamw --betas 0.9 1", "under 1"),
        ("--optimizer muon --momentum 0.8", "--muon-momentum"),
        (f"--sync {TOP_K}:TopK --sync-args k=3", "some of: share"),
        (f"--sync {TOP_K}:TopK --sync-args share=3", "share must be above 0"),
        (f"--sync {TOP_K}:TopKRounds --local-steps 3", "your own takes --sync-args"),
        (f"--sync {OWN}:number", "subclass of common.sync.Sync"),
        (f"--sync {OWN}:NoWorld", "cannot be called as NAME(model, world, **keywords)"),
        (f"--sync {OWN}:NoSuper", "super().__init__(model, world)"),
        (f"--sync {OWN}:ShortHook", "after_update(self, global_step, lr)"),
        (f"--sync {OWN}:Misspelt", "Nothing calls after_step"),
        ("--sync common.sync:Sync", "would leave the ranks' weights apart"),
        (f"--sync {OWN}:SharedTensor", "momentum has no state_dict"),
        (f"--sync {LION}:Lion", "Give it as --optimizer"),
        (f"--optimizer {TOP_K}:TopK", "Give it as --sync"),
        (f"--optimizer {OWN}:Unshared", "The schedule does not reach"),
        (f"--optimizer {OWN}:OwnRate", "would miss the schedule"),
        (f"--optimizer {OWN}:OnParameters", "parameter.last"),
        (f"--optimizer {OWN}:only_matrices", "would never learn"),
        ("--optimizer torch.optim:SGD --optimizer-args nesterov=no", "true or false"),
        (f"--sync {OWN}:Unsavable", "Unsavable.draws holds a Random"),
        (f"--sync {OWN}:Returning", "in place"),
        (f"--sync {OWN}:Replacing", "in place"),
        (f"--sync {OWN}:Periodic", "Start two with torchrun"),
    ],
)
def test_one_message_names_the_mistake(flags, words, few_images, tmp_path, launch):
    message = launch(*imagenet_flags(few_images, tmp_path, *SHORT, *flags.split()), fails=True)
    assert words in message and message.count("error: ") == 1


def test_a_syntax_error_gets_one_message(tmp_path, launch):
    (tmp_path / "broken.py").write_text("\nclass Lion(:\n")
    assert "Line 2 of" in launch("--test", "--optimizer", f"{tmp_path}/broken.py:Lion", fails=True)


def test_a_wrapper_may_pass_the_rate_on_by_itself(few_images, tmp_path, launch):
    own = ["--optimizer", f"{OWN}:Unshared", "--optimizer-args", "passes_on=true"]
    for name, flags in {"own": own, "sgd": ["--optimizer", "torch.optim:SGD", "--lr", 0.1, "--wd", 0]}.items():
        launch(*imagenet_flags(few_images, tmp_path / name, *SHORT, *flags, "--lr-schedule", "cosine"))
    assert_same_weights(tmp_path / "own", tmp_path / "sgd")


@pytest.mark.parametrize("flags", [f"--sync {OWN}:Drifting", f"--optimizer {OWN}:Noisy --lr 0.1"])
def test_ranks_that_drift_apart_get_no_score(flags, job, tmp_path):
    assert "is_replicated = False" in only_error(job("run", *flags.split(), "--epochs", 1))
    assert not events(tmp_path / "run", "val") and not (tmp_path / "run/weights.pt").exists()


def test_the_self_test_sees_whether_a_sync_mixes():
    flags = ["--test", "--device", "cpu", "-j", 0, "--image-size", 16, "--sync"]
    assert "The test failed" in only_error(Job("train_imagenet.py", [*flags, f"{OWN}:OnCopies"], 2))
    rounds = ["--test", "--dataset", "text", "--sync", f"{TOP_K}:TopKRounds", "--sync-args", "share=0.5", "steps=3"]
    assert (
        "The test passed" in Job("trainer_multi.py", [*rounds, "--optimizer", "muon", "--device", "cpu"], 2).succeed()
    )


@pytest.mark.parametrize(
    "flags",
    [
        f"--optimizer {LION}:Lion --lr 0.01 --sync {TOP_K}:TopK --precision fp16 --channels-last",
        f"--optimizer muon --lr 0.01 --sync {TOP_K}:TopKRounds --sync-args steps=2 --precision bf16",
        f"--optimizer {OWN}:Untidy --lr-schedule cosine --sync {OWN}:Forgetful",
        f"--optimizer torch.optim:RMSprop --sync {OWN}:Periodic",
        "--optimizer soap --soap-every 3 --lr 0.1",
    ],
    ids=["lion-topk", "muloco", "untidy", "periodic", "soap"],
)
def test_a_stop_ends_bit_equal_on_3_ranks(flags, few_images, tmp_path):
    """SOAP refreshes in its fourth step, and stops before, at and after that."""
    flags = imagenet_flags(few_images, tmp_path, *SHORT, *flags.split())
    assert_resumes_bit_equal("train_imagenet.py", flags, 3, tmp_path, [3, 1, 1] if "soap" in flags else [5])
    run, unbroken = (events(tmp_path / name, "train") for name in ("run", "unbroken"))
    assert [line.get("bytes_sent") for line in run] == [line.get("bytes_sent") for line in unbroken]


@pytest.mark.parametrize(
    ("built_in", "own"),
    [
        ("", f"--sync {OWN}:OwnDdp"),
        ("--accum-steps 2 --clip-grad-norm 0.5", f"--sync {TOP_K}:TopK --sync-args share=1"),
        ("--sync local", f"--sync {OWN}:Reporting"),
        ("--sync diloco --local-steps 3", f"--sync {TOP_K}:TopKRounds --sync-args share=1 steps=3 outer_momentum=0.5"),
    ],
    ids=["ddp", "topk", "periodic", "diloco"],
)
def test_without_compression_each_gives_the_built_in_syncs_weights(built_in, own, job, tmp_path):
    job("built-in", *built_in.split()).succeed()
    output = job("own", *own.split(), *built_in.split() * ("--sync" not in built_in)).succeed()
    torch.testing.assert_close(weights(tmp_path / "own"), weights(tmp_path / "built-in"), atol=1e-5, rtol=0)
    ours, theirs = (events(tmp_path / name, "val")[-1].get("consensus", 0) for name in ("own", "built-in"))
    assert ours == pytest.approx(theirs, rel=1e-3)
    assert ("counted no bytes" in output) == (str(OWN) in own)


def test_a_compressor_sees_neither_the_loss_scale_nor_an_overflow():
    model, seen = torch.nn.Linear(2, 1, bias=False), []
    sync = own_methods.Mean(model)
    sync.loss_scaler = torch.amp.GradScaler("cpu", 1024.0)
    sync.reduce_gradients = lambda gradients: seen.append(gradients["weight"].clone())
    for value in (3.0, torch.inf):
        model.zero_grad()
        with sync.backward(True):
            sync.loss_scaler.scale(model(torch.tensor([1.0, value]))).backward()
        assert model.weight.grad[0, 1] == 1024 * value
    assert [gradient.tolist() for gradient in seen] == [[[1, 3]]]


def test_top_k_sends_the_largest_entries_owes_the_rest_and_counts_its_bytes(job, tmp_path):
    sync = TopK(torch.nn.Linear(4, 1, bias=False), World(), 0.25)
    for expected in ([0, -3, 0, 0], [0, 0, 4, 0], [0, -6, 0, 0]):
        sync.reduce_gradients({"weight": (gradient := torch.tensor([[1.0, -3, 2, 0]]))})
        assert gradient.tolist() == [expected]
    job("run", "--sync", f"{TOP_K}:TopK", "--sync-args", "share=1e-9", "--epochs", 1).succeed()
    tensors = [name for name in weights(tmp_path / "run") if name.endswith(("weight", "bias"))]
    assert {line["bytes_sent"] for line in events(tmp_path / "run", "train")} == {2 * 8 * len(tensors)}


def test_on_other_ranks_a_syncs_state_starts_from_the_checkpoints_model(job, tmp_path):
    flags = ["--sync", f"{TOP_K}:TopKRounds", "--sync-args", "steps=5", "share=1", "--lr", 1]
    job("run", *flags, "--max-steps", 5).succeed()
    job("run", *flags, "--max-steps", 1, ranks=2).succeed()
    before, after = (sorted(tmp_path.glob(f"run/checkpoints/*step0000000{step}*"))[0] for step in (5, 6))
    anchors = torch.load(after.with_suffix(".rank1.pt"))["state"]["sync"]["anchors"][1]
    model = torch.load(before)["state"]["model"]
    assert anchors and all(torch.equal(anchor, model[name]) for (_, name), (_, anchor) in anchors)
    outer = [torch.load(checkpoint)["state"]["outer"]["state"] for checkpoint in (before, after)]
    assert outer[0]
    torch.testing.assert_close(*outer, rtol=0, atol=0)


@needs_timm
def test_the_lion_example_is_timms_and_a_backbone_keeps_its_share(few_images, tmp_path, launch):
    for name, spec in {"ours": f"{LION}:Lion", "timm": "timm.optim:Lion"}.items():
        flags = ["--optimizer", spec, "--optimizer-args", "betas=0.8,0.9", "--wd", 0.5, "--backbone-lr-factor", 0.5]
        launch(*imagenet_flags(few_images, tmp_path / name, *SHORT, *flags, "--lr", 0.1, "--no-norm-bias-decay"))
    torch.testing.assert_close(weights(tmp_path / "ours"), weights(tmp_path / "timm"))
    groups = torch.load(max(tmp_path.glob("ours/checkpoints/*")))["state"]["optimizer"]["param_groups"]
    assert {(group["lr_factor"], group["weight_decay"]) for group in groups} == {(0.5, 0.5), (0.5, 0), (1, 0.5), (1, 0)}


def test_betas_and_eps_reach_adamw(few_images, tmp_path, launch):
    flags = "--optimizer adamw --betas .5 .6 --eps .01"
    launch(*imagenet_flags(few_images, tmp_path / "flag", *SHORT, *flags.split()))
    own = "--optimizer torch.optim:AdamW --optimizer-args betas=.5,.6 eps=.01 fused=true"
    launch(*imagenet_flags(few_images, tmp_path / "torch", *SHORT, *own.split()))
    assert_same_weights(tmp_path / "flag", tmp_path / "torch")


@pytest.mark.parametrize("name", ["muon", "soap"])
def test_the_adamw_part_has_its_own_rate_betas_and_eps(name):
    flags = f"--optimizer {name} --lr 0.02 --adamw-lr 0.005 --betas 0.5 0.6 --eps 0.1 --wd 0.1"
    args = parse_args(flags.split() + ["--muon-momentum", 0.7] * (name == "muon"))[0]
    model = torch.nn.Sequential(*(torch.nn.Linear(3, 3) for _ in range(3)))
    optimizer, twin = cli.build_optimizers(args, model, None)[0], torch.nn.Parameter(model[0].weight.detach().clone())
    reference = torch.optim.AdamW([twin], 0.0025, (0.5, 0.6), 0.1, 0.1)
    for _ in range(3):
        twin.grad = model[0].weight.grad = torch.randn(3, 3)
        set_lr(optimizer, 0.01)
        optimizer.step()
        reference.step()
    torch.testing.assert_close(model[0].weight, twin)
    hidden = optimizer.param_groups[0]
    assert hidden["muon"] and hidden["lr"] == 0.01 and (name == "soap" or hidden["momentum"] == 0.7)


def test_the_files_are_the_runs_code_and_name_its_row_but_no_run_folder_imports_them(job, tmp_path, launch):
    lion, top_k, mark = Path(shutil.copy(LION, tmp_path)), Path(shutil.copy(TOP_K, tmp_path)), tmp_path / "imported"
    own = ["--optimizer", f"{lion}:Lion", "--sync", f"{top_k}:TopK", "--lr", 0.1, "--epochs", 1]
    job("runs/a", *own, ranks=2).succeed()
    job("runs/b", *own, "--sync-args", "share=0.5", "--optimizer-args", "betas=0.5,0.6", ranks=2).succeed()
    job("runs/c", "--epochs", 1, ranks=2).succeed()
    job("runs/d", "--epochs", 1, "--sync", f"{OWN}:Periodic", "--optimizer", "torch.optim:SGD", "--lr", 0.1).succeed()
    assert {file.name for file in tmp_path.glob("runs/a/source/*/*")} == {"train_imagenet.py", "lion.py", "top_k.py"}

    for file in (lion, top_k):
        file.write_text(f"{file.read_text()}open({str(mark)!r}, 'w').close()\n")
    table = launch(tmp_path / "runs", "--out", tmp_path / "table", script=report)
    for row in (
        "Lion, TopK ",
        "Lion, TopK, betas 0.5 0.6, share 0.5 ",
        "SGD, all-reduce ",
        "torch.optim:SGD, Periodic",
    ):
        assert row in table
    assert "counted no bytes" in table and "differ in: code" not in table
    score = events(tmp_path / "runs/a", "val")[-1]["loss"]
    assert f"loss {score:.5g}" in launch("-e", "--output-dir", tmp_path / "runs/a", "-j", 0)
    assert not mark.exists()
    refusal = only_error(job("runs/a", *own, ranks=2))
    assert "lion.py has changed" in refusal and "top_k.py has changed" in refusal and mark.exists()


@pytest.mark.cuda
@pytest.mark.parametrize(
    "flags",
    [
        f"--optimizer {LION}:Lion --lr 0.01 --sync {TOP_K}:TopK --precision fp16",
        f"--optimizer soap --soap-every 2 --sync {TOP_K}:TopKRounds --sync-args steps=2",
    ],
)
def test_a_stop_ends_bit_equal_on_a_gpu(flags, few_images, tmp_path):
    flags = imagenet_flags(few_images, tmp_path, *SHORT, *flags.split(), "--device", "cuda")
    assert_resumes_bit_equal("train_imagenet.py", flags, min(2, torch.cuda.device_count()), tmp_path, [5])
