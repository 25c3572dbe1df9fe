import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from common import cli
from tests.helpers import SAVED_FORMS, parse_args
from train_imagenet import build_parser


@given(st.lists(st.sampled_from("-_"), min_size=2, max_size=2), st.booleans(), st.integers(0, 999))
def test_dashes_and_underscores_are_interchangeable(joints, with_equals, value):
    flag = "--chk{}min{}seconds".format(*joints)
    args = build_parser().parse([f"{flag}={value}"] if with_equals else [flag, str(value)])
    assert args.chk_min_seconds == value


def test_values_keep_their_spelling():
    assert str(build_parser().parse(["--chk_prefix=a_b-c"]).output_dir) == "a_b-c"


@pytest.mark.parametrize(
    ("argv", "words"),
    [
        (["--epoch", "3"], "did you mean --epochs"),
        (["-b", "0"], "above 0"),
        (["--lr", "nan"], "expected a number"),
        (["--chk-overhead", "2"], "such as 0.02"),
        (["--output-dir", ""], "is a variable unset"),
        (["--mint"], "--cache-size"),
    ],
)
def test_mistakes(argv, words, capsys):
    with pytest.raises(SystemExit, match="2"):
        parse_args(argv)
    assert words in capsys.readouterr().err


def test_explicit_flags_beat_the_preset_even_at_their_defaults():
    args, _ = parse_args(["--test", "-a", "resnet18"])
    assert (args.arch, args.image_size) == ("resnet18", 32)


@pytest.mark.parametrize(
    ("argv", "precision"),
    [
        ("--amp", "fp16"),
        ("--fp16 --static-loss-scale 128", "fp16"),
        ("--opt-level O2 --loss-scale dynamic", "fp16"),
        ("--amp --opt-level O0", "fp32"),
        ("--amp --precision bf16", "bf16"),
    ],
)
def test_apex_flags(argv, precision):
    assert parse_args(argv.split())[0].precision == precision


def test_moot_flags_warn_once_each_and_leave_the_run_the_same():
    moot = "--persist --dynamic --overwrite --keep-batchnorm-fp32 True --nnodes 2 --node_rank 0 --node_ip_list a b "
    _, settings = parse_args((moot + "--node_port_list 1 --tic-tac --tic-tac-len 2 --rename --local_rank 0").split())
    assert len(settings.warnings) == 11
    assert settings.training_flags == {}


def test_default_folder_follows_the_experiment():
    def folder(text):
        return str(parse_args(text.split())[1].default_output_dir)

    assert folder("--lr 0.2") == folder("--lr 0.2 -j 1 --dali --resume True")
    others = ("--lr 0.2", "--seed 1", "--data x", "--amp", "--epochs 9", "-b 8", "--global-batch 8", "--resume x")
    assert len({folder(text) for text in ("", "--start-epoch 1", *others)}) == 10


@pytest.mark.parametrize("words", ["-b32 -e", "-eb32", "-b=32 -e", "-eb 32", "--batch_size=32 --evaluate"])
def test_every_spelling_of_a_flag_counts_as_given(words):
    parser = build_parser()
    assert parser.parse(words.split()).batch_size == 32 and parser.given == {"batch_size", "evaluate"}


def test_help_shows_groups_defaults_and_aliases():
    text = " ".join(build_parser().format_help().split())
    assert all(words in text for words in ("optimizer:", "(default: resnet18)", "--chk-prefix"))


@pytest.mark.parametrize("form", SAVED_FORMS)
def test_argument_files(tmp_path, form):
    (tmp_path / "inner.args").write_bytes(SAVED_FORMS[form]("# it's a note\n--label_smoothing=0.1 \\\n--epochs 7\n"))
    (tmp_path / "outer.args").write_text(f"@{tmp_path}/inner.args\n--data 'my # photos' run#2  # here\n--lr 0.3\n")
    args, _ = parse_args(["--dali", f"@{tmp_path}/outer.args", "--lr", "0.5", "--output-dir", "@home"])
    assert (args.label_smoothing, args.epochs, args.lr) == (0.1, 7, 0.5)
    assert list(map(str, [*args.data, args.output_dir])) == ["my # photos", "run#2", "@home"]


@pytest.mark.parametrize(("text", "words"), [(None, "No such file"), ("--data 'x", "No closing"), ("@{}", "itself")])
def test_bad_argument_files(tmp_path, capsys, text, words):
    if text:
        (tmp_path / "a.args").write_text(text.format(tmp_path / "a.args"))
    with pytest.raises(SystemExit, match="2"):
        parse_args([f"@{tmp_path}/a.args"])
    assert words in capsys.readouterr().err


@pytest.mark.parametrize("flag", ["optimizer", "sync"])
def test_an_unknown_method_is_never_taken_for_another(flag):
    args, model = parse_args([])[0], torch.nn.Linear(2, 2)
    setattr(args, flag, "mine")
    with pytest.raises(cli.UserError, match=f"no {flag} 'mine'"):
        cli.build_optimizers(args, model, None) if flag == "optimizer" else cli.build_sync(args, model, None, None)
