import pytest
import torch

from common.run.means import count_correct


@pytest.mark.parametrize("classes", [1, 3, 5, 20])
def test_accuracy_equals_counting_ranks(classes):
    logits, labels = torch.randn(200, classes), torch.randint(classes, (200,))
    better = (logits > logits.gather(1, labels[:, None])).sum(1)
    assert count_correct(logits, labels).tolist() == [(better < 1).sum(), (better < 5).sum()]


def test_nan_is_never_correct():
    assert count_correct(torch.full((4, 2), torch.nan), torch.tensor([0, 1, 0, 1])).tolist() == [0, 0]
