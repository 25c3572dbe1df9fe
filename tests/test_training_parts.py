"""Schedule, accuracy, optimizer and precision."""

import copy

import numpy as np
import pytest
import torch
from torch import nn
from torch.optim.swa_utils import AveragedModel, get_ema_multi_avg_fn
from torch.utils._python_dispatch import TorchDispatchMode

from common.accuracy import count_correct
from common.checkpoint.state import Values, load_into, map_tensors
from common.ema import MovingAverage
from common.models.classifiers import build_classifier, place
from common.optim import sgd
from common.precision import Precision
from common.progress import Step
from common.seeding import random_bits
from train_imagenet import learning_rate

CPU = torch.device("cpu")


@pytest.mark.parametrize(
    ("epoch", "index", "expected"),
    [
        *[(0, 0, 1 / 500), (2, 49, 0.5), (4, 99, 1), (5, 0, 1), (29, 99, 1), (30, 0, 0.1), (60, 0, 0.01)],
        *[(79, 0, 0.01), (80, 0, 1e-3), (90, 0, 1e-4), (119, 0, 1e-4), (120, 0, 1e-5)],
    ],
)
def test_schedule(epoch, index, expected):
    assert learning_rate(0.8, Step(epoch, index, 100, 1, 1.0)) == pytest.approx(0.8 * expected)


def test_random_bits_are_splitmix64():
    # The first outputs of the reference implementation from the seed 1234567.
    assert random_bits(1234567, np.arange(2)).tolist() == [6457827717110365317, 3203168211198807973]


@pytest.mark.parametrize("classes", [1, 3, 5, 20])
def test_accuracy_equals_counting_ranks(classes):
    logits, labels = torch.randn(200, classes), torch.randint(classes, (200,))
    better = (logits > logits.gather(1, labels[:, None])).sum(1)
    assert count_correct(logits, labels).tolist() == [(better < 1).sum(), (better < 5).sum()]


def test_nan_is_never_correct():
    assert count_correct(torch.full((4, 2), torch.nan), torch.tensor([0, 1, 0, 1])).tolist() == [0, 0]


def take_steps(model, optimizer, precision, factors):
    for number, factor in enumerate(factors):
        images = torch.randn(4, 3, 16, 16, generator=torch.Generator().manual_seed(number))
        precision.backward(model(images).square().mean() * factor)
        precision.update(optimizer)


def test_fused_sgd_equals_plain_sgd_when_the_first_step_overflows():
    model = build_classifier("tiny_groupnorm", 4, 16)
    twin = copy.deepcopy(model)
    fixed = Precision("fp16", CPU, loss_scale=8)
    take_steps(model, sgd(model, 0.1, 0.9, 1e-2), fixed, [torch.inf, 1, 1])
    plain = torch.optim.SGD(twin.parameters(), 0.1, 0.9, weight_decay=1e-2)
    take_steps(twin, plain, Precision("fp16", CPU), [torch.inf, 1, 1])
    torch.testing.assert_close(model.state_dict(), twin.state_dict())
    assert fixed.scaler.get_scale() == 8


def test_optimizer_state_survives_a_change_of_memory_format_and_keeps_the_scripts_settings():
    fp32, model = Precision("fp32", CPU), build_classifier("tiny_groupnorm", 4, 16)
    optimizer = sgd(model, 0.1, 0.9, 0.5)
    take_steps(model, optimizer, fp32, [1, 1])
    twin = place(copy.deepcopy(model), CPU, channels_last=True)
    twin_optimizer = sgd(twin, 0.1, 0.9, 0.0)
    load_into(twin_optimizer, copy.deepcopy(optimizer.state_dict()), "a file")
    optimizer.param_groups[0]["weight_decay"] = 0.0
    take_steps(model, optimizer, fp32, [1])
    take_steps(twin, twin_optimizer, fp32, [1])
    torch.testing.assert_close(model.state_dict(), twin.state_dict())


@pytest.mark.parametrize(("name", "size"), [("inception_v3", 299), ("googlenet", 64), ("vit_b_32", 64)])
def test_models_with_special_needs_return_plain_logits(name, size):
    with torch.device("meta"):
        assert build_classifier(name, 7, size)(torch.zeros(2, 3, size, size)).shape == (2, 7)


def test_nothing_in_the_model_is_left_on_the_cpu():
    meta = torch.device("meta")
    model = place(build_classifier("resnet18", 4, 32), meta, channels_last=True)
    logits, labels = model(torch.zeros(2, 3, 32, 32, device=meta)), torch.zeros(2, dtype=torch.int64, device=meta)
    nn.functional.cross_entropy(logits, labels).backward()
    momentum = [state["momentum_buffer"] for state in sgd(model, 0.1, 0.9, 0).state.values()]
    tensors = [*momentum, *(parameter.grad for parameter in model.parameters()), count_correct(logits, labels)]
    assert {tensor.device for tensor in tensors} == {meta}


def test_the_moving_average_is_torchs_bit_for_bit():
    model = build_classifier("tiny", 4, 16)
    ours, torchs = MovingAverage(model, 0.7), AveragedModel(model, None, None, get_ema_multi_avg_fn(0.7), True)
    for _ in range(3):
        take_steps(model, sgd(model, 0.1, 0, 0), Precision("fp32", CPU), [1, 1])
        ours.update_parameters(model)
        torchs.update_parameters(model)
    torch.testing.assert_close(ours.state_dict(), torchs.state_dict(), rtol=0, atol=0)


@pytest.mark.parametrize(("build", "copies"), [(MovingAverage, 0), (lambda model, _: AveragedModel(model), 1)])
def test_the_moving_average_copies_nothing_from_the_host(build, copies):
    class CountCopies(TorchDispatchMode):
        seen = 0

        def __torch_dispatch__(self, operation, _types, arguments=(), options=None):
            self.seen += operation is torch.ops.aten._to_copy.default and arguments[0].is_cpu
            return operation(*arguments, **options or {})

    model = nn.Linear(2, 2, bias=False, device="meta")
    average = build(model, 0.5)
    with CountCopies() as counter:
        for _ in range(2):
            average.update_parameters(model)
    assert counter.seen == copies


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
