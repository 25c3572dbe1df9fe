"""Through any sequence of a user's actions, a folder's files belong to one history, and no result is lost."""

import random
import shutil
import tempfile
from pathlib import Path

import torch
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, invariant, precondition, rule

from common import cli
from common.checkpoint import Values
from common.checkpoint.store import list_checkpoints
from common.run import start_run
from common.run.folder import WeightFiles
from common.tools.runs import read_runs
from tests.helpers import events
from tests.run.test_misuse import Numbers

STEPS_AN_EPOCH = 6
ODD_NAMES = ["run 2", "a[1]*", "é\n", "epoch0001-step00000003.pt"]


class Killed(BaseException):
    pass


def launch(flags, dice, kill_at=None):
    """A script whose model is the list of its random losses, so that each file tells its own history."""
    parser = cli.Parser("history", None)
    cli.add_run_flags(parser, epochs=2, batch_size=1)
    args = parser.parse([*map(str, flags), "--device", "cpu", "--chk-freq", "4", "-p", "1"])
    with start_run(cli.run_settings(parser, args, "list")) as run:
        model = Values(losses=torch.zeros(0))
        run.register(model=model)
        run.begin({})
        try:
            for _ in run.epochs():
                for _ in run.steps(Numbers(run.world)):
                    model.losses = torch.cat([model.losses, torch.tensor([float(dice.randrange(10**6))])])
                    run.end_step(model.losses[-1], 0.1)
                    if run.steps_this_launch == kill_at:
                        raise Killed
                run.end_epoch({"loss": model.losses[-1].item()})
        except Killed:
            run.close()  # the checkpoint in flight arrives, so that the test can look at the folder


def losses_in(file):
    content = torch.load(file)
    return (content["state"]["model"] if "state" in content else content)["losses"].tolist()


class UserActions(RuleBasedStateMachine):
    def __init__(self):
        super().__init__()
        self.root, self.dice = Path(tempfile.mkdtemp()), random.Random(0)
        self.folder, self.epochs = self.root / "run", 2
        self.copies, self.precious = [], set()
        self.is_settled = False  # whether the last action was a launch that ended in order

    def teardown(self):
        shutil.rmtree(self.root)

    def launch(self, *flags, kill_at=None):
        before = self.contents()
        try:
            launch(["--output-dir", self.folder, "--epochs", self.epochs, *flags], self.dice, kill_at)
        except SystemExit:
            assert self.contents() == before  # a refusal changes nothing
            return
        self.is_settled = kill_at is None and bool(self.checkpoints())
        if self.is_settled and (self.folder / "weights.pt").exists():
            self.precious.add(tuple(losses_in(self.folder / "weights.pt")))

    def contents(self):
        return {file: file.read_bytes() for file in self.root.rglob("*") if file.is_file() and file.name != ".lock"}

    def checkpoints(self):
        return list_checkpoints(self.folder / "checkpoints", "")

    @rule(steps=st.sampled_from([2, 5, 6, 9, 100]), fresh=st.sampled_from([[], [], [], ["--fresh"]]))
    def train(self, steps, fresh):
        self.launch("--max-steps", steps, *fresh)

    @rule(steps=st.integers(1, 8))
    def kill(self, steps):
        self.launch(kill_at=steps)

    @rule()
    def kill_between_a_best_model_and_its_checkpoint(self):
        save_best = WeightFiles.save_best

        def fatal(*arguments, **named):
            save_best(*arguments, **named)
            raise Killed

        WeightFiles.save_best = fatal
        try:
            self.launch(kill_at=10**6)
        finally:
            WeightFiles.save_best = save_best

    @rule(more=st.integers(-1, 2))
    def change_the_length(self, more):
        self.epochs, self.is_settled = max(1, self.epochs + more), False

    @precondition(lambda self: self.checkpoints())
    @rule(place=st.sampled_from(["{}.pt", "checkpoints/kept{}-epoch0009-step00000099.pt", "../elsewhere{}.pt"]))
    def copy_a_checkpoint(self, place):
        self.copies.append(place.format(len(self.copies)))
        shutil.copy(self.checkpoints()[-1], self.folder / self.copies[-1])
        self.precious.add(tuple(losses_in(self.folder / self.copies[-1])))

    @precondition(lambda self: self.copies or self.checkpoints())
    @rule(data=st.data(), steps=st.sampled_from([1, 7, 100]))
    def go_back(self, data, steps):
        files = [*(self.folder / copy for copy in self.copies), *self.checkpoints()]
        self.launch("--resume", files[data.draw(st.integers(0, len(files) - 1))], "--max-steps", steps)

    @precondition(lambda self: self.folder.exists())
    @rule(name=st.sampled_from(ODD_NAMES))
    def move(self, name):
        self.folder = self.folder.rename(self.root / name)

    @rule(pattern=st.sampled_from(["checkpoints/epoch*", "best.pt", "metrics.jsonl", "config.json"]))
    def clean_up(self, pattern):
        for file in self.folder.glob(pattern):
            file.rename(tempfile.mktemp(dir=self.root))
        self.is_settled = False

    @invariant()
    def no_result_is_lost(self):
        files = (file for file, content in self.contents().items() if content.startswith(b"PK"))
        assert self.precious <= {tuple(losses_in(file)) for file in files}

    @precondition(lambda self: self.is_settled)
    @invariant()
    def the_files_have_one_history(self):
        newest, *older = self.checkpoints()
        history, progress = losses_in(newest), torch.load(newest)["progress"]
        logged = [(line["global_step"], line["loss"]) for line in events(self.folder, "train")]
        if progress["epoch"] == self.epochs and not (self.folder / "weights.pt").exists():
            raise AssertionError("a finished run has no weights.pt")
        if (self.folder / "weights.pt").exists():
            assert losses_in(self.folder / "weights.pt") == history and len(history) == STEPS_AN_EPOCH * self.epochs
        assert logged == list(enumerate(history, 1))[len(history) - len(logged) :]
        for file in filter(Path.exists, [*older, self.folder / "best.pt"]):
            assert losses_in(file) == history[: len(losses_in(file))]
        if (self.folder / "best.pt").exists() and events(self.folder, "val"):
            assert read_runs([self.folder])[0].summary()["best"] == losses_in(self.folder / "best.pt")[-1]


def test_a_kept_copy_of_a_checkpoint_lets_no_new_run_overwrite_the_results():
    user = UserActions()
    user.train(100, [])
    user.copy_a_checkpoint("checkpoints/kept{}-epoch0009-step00000099.pt")
    user.clean_up("checkpoints/epoch*")
    before = user.contents()
    user.train(100, [])
    assert user.contents() == before
    user.teardown()


TestUserActions = UserActions.TestCase
TestUserActions.settings = settings(max_examples=40, stateful_step_count=14)
