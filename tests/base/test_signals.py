import os
import shlex
import signal
import subprocess
import sys
from functools import partial
from subprocess import PIPE, STDOUT

import pytest

from common.run import Run
from tests.helpers import imagenet_flags, start
from tests.testbed.jobs import ROOT


def hang_up(inherited, _rank):
    signal.signal(signal.SIGHUP, inherited)
    end_step = Run.end_step

    def after_a_signal(*arguments):
        signal.raise_signal(signal.SIGHUP)
        end_step(*arguments)

    Run.end_step = after_a_signal


@pytest.mark.parametrize(
    ("inherited", "words"), [(signal.SIG_DFL, "Stopped by SIGHUP and saved"), (signal.SIG_IGN, "Finished in")]
)
def test_a_hangup_saves_unless_nohup_ignores_it(images, tmp_path, inherited, words):
    job = start(images, tmp_path, "--epochs", 1, prepare=partial(hang_up, inherited))
    assert words in (job.succeed() if inherited == signal.SIG_IGN else job.stopped_by(signal.SIGHUP))


def test_ctrl_c_ends_a_shells_loop(few_images, tmp_path):
    command = shlex.join(map(str, [sys.executable, "train_imagenet.py", *imagenet_flags(few_images, tmp_path)]))
    loop = f"for seed in 0 1; do {command} --epochs 999; echo went on; done"
    heed_ctrl_c = partial(signal.signal, signal.SIGINT, signal.SIG_DFL)  # `make test &` inherits an ignored SIGINT
    with subprocess.Popen(
        ["bash", "-c", loop], cwd=ROOT, stdout=PIPE, stderr=STDOUT, start_new_session=True, preexec_fn=heed_ctrl_c
    ) as shell:
        assert any(b"Epoch" in line for line in shell.stdout)
        os.killpg(shell.pid, signal.SIGINT)
        try:
            output = shell.communicate(timeout=30)[0].decode()
        except subprocess.TimeoutExpired:
            os.killpg(shell.pid, signal.SIGKILL)
            raise
    assert "Stopped by SIGINT and saved" in output and "went on" not in output and "Traceback" not in output
