import signal
from functools import partial

import pytest

from common.run import Run
from tests.helpers import train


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
    assert words in train(images, tmp_path, "--epochs", 1, prepare=partial(hang_up, inherited))
