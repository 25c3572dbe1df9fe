import pytest

from common.cli import Recipe, learning_rate
from common.run.progress import Step


@pytest.mark.parametrize(
    ("epoch", "index", "expected"),
    [
        *[(0, 0, 1 / 500), (2, 49, 0.5), (4, 99, 1), (5, 0, 1), (29, 99, 1), (30, 0, 0.1), (60, 0, 0.01)],
        *[(79, 0, 0.01), (80, 0, 1e-3), (90, 0, 1e-4), (119, 0, 1e-4), (120, 0, 1e-5)],
    ],
)
def test_schedule(epoch, index, expected):
    assert learning_rate(0.8, Step(epoch, index, 100, 1, 1.0), Recipe()) == pytest.approx(0.8 * expected)
