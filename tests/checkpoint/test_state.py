import pytest
import torch

from common.checkpoint.state import Values, map_tensors


@pytest.mark.parametrize("device", ["meta", pytest.param("cuda:0", marks=pytest.mark.cuda)])
def test_values_come_back_on_their_device(device):
    values = Values(history=torch.zeros(2, device=device), pair=[torch.zeros(1), torch.zeros(1, device=device)], best=0)
    values.load_state_dict({"history": torch.ones(3), "pair": [torch.ones(1), torch.ones(1)], "best": 2})
    assert [str(tensor.device) for tensor in (values.history, *values.pair)] == [device, "cpu", device]
    assert (len(values.history), values.best) == (3, 2)


@pytest.mark.cuda
def test_a_value_that_starts_as_none_comes_back_on_the_gpu():
    saved = map_tensors(Values(mean=torch.ones(2, device="cuda")).state_dict(), lambda _, tensor: tensor.cpu())
    values = Values(mean=None)
    values.load_state_dict(saved)
    assert vars(values).keys() == {"mean"} and values.mean.is_cuda
