"""Optimizer, precision and moving average."""

import copy

import pytest
import torch
from torch import nn
from torch.optim.swa_utils import AveragedModel, get_ema_multi_avg_fn
from torch.utils._python_dispatch import TorchDispatchMode

from common.checkpoint.state import load_into
from common.models.classifiers import build_classifier, place
from common.optim import set_lr
from common.optim.basic import MovingAverage, fused_sgd, parameter_groups
from common.optim.precision import Precision

CPU = torch.device("cpu")


def take_steps(model, optimizer, precision, factors):
    for number, factor in enumerate(factors):
        images = torch.randn(4, 3, 16, 16, generator=torch.Generator().manual_seed(number))
        precision.backward(model(images).square().mean() * factor)
        precision.update(optimizer)


def test_fused_sgd_equals_plain_sgd_when_the_first_step_overflows():
    model = build_classifier("tiny_groupnorm", 4, 16)
    twin = copy.deepcopy(model)
    fixed = Precision("fp16", CPU, loss_scale=8)
    take_steps(model, fused_sgd(parameter_groups(model), 0.1, 0.9, 1e-2), fixed, [torch.inf, 1, 1])
    plain = torch.optim.SGD(twin.parameters(), 0.1, 0.9, weight_decay=1e-2)
    take_steps(twin, plain, Precision("fp16", CPU), [torch.inf, 1, 1])
    torch.testing.assert_close(model.state_dict(), twin.state_dict())
    assert fixed.scaler.get_scale() == 8


def test_optimizer_state_survives_a_change_of_memory_format_and_keeps_the_scripts_settings():
    fp32, model = Precision("fp32", CPU), build_classifier("tiny_groupnorm", 4, 16)
    optimizer = fused_sgd(parameter_groups(model), 0.1, 0.9, 0.5)
    take_steps(model, optimizer, fp32, [1, 1])
    twin = place(copy.deepcopy(model), CPU, channels_last=True)
    twin_optimizer = fused_sgd(parameter_groups(twin), 0.1, 0.9, 0.0)
    load_into(twin_optimizer, copy.deepcopy(optimizer.state_dict()), "a file")
    optimizer.param_groups[0]["weight_decay"] = 0.0
    take_steps(model, optimizer, fp32, [1])
    take_steps(twin, twin_optimizer, fp32, [1])
    torch.testing.assert_close(model.state_dict(), twin.state_dict())


def test_without_its_warm_up_the_moving_average_is_torchs_bit_for_bit():
    model = build_classifier("tiny", 4, 16)
    ours, torchs = MovingAverage(model, 0.7), AveragedModel(model, None, None, get_ema_multi_avg_fn(0.7), True)
    ours.warms_up = False
    for _ in range(3):
        take_steps(model, fused_sgd(parameter_groups(model), 0.1, 0, 0), Precision("fp32", CPU), [1, 1])
        ours.update_parameters(model)
        torchs.update_parameters(model)
    counts = {f"module.{name}": value for name, value in model.state_dict().items() if not value.is_floating_point()}
    torch.testing.assert_close(ours.state_dict(), torchs.state_dict() | counts, rtol=0, atol=0)


def test_the_moving_average_forgets_its_start_and_leaves_tables_and_masks_alone():
    model = nn.utils.weight_norm(nn.Linear(1, 1))
    model.table, model.mask = nn.Buffer(torch.arange(5000)), nn.Buffer(torch.tensor([0, -torch.inf]))
    average, expected = MovingAverage(model, 0.9999), 0
    for count in range(100):
        nn.init.constant_(model.bias, count)
        average.update_parameters(model)
        expected += 9 / (count + 9) * (count - expected)
    assert average.module.bias.item() == pytest.approx(expected) and expected > 85
    assert torch.equal(average.module.table, model.table) and torch.equal(average.module.mask, model.mask)


@pytest.mark.parametrize(
    ("rates", "default", "expected"),
    [([0.01, None], 0.1, [0.2, 2]), ([None, 1], 0.1, [2, 20]), ([0.05, 0.5], 0.001, [0.2, 2]), ([None], 0, [2])],
)
def test_set_lr_keeps_the_ratios_of_the_groups_also_through_0_and_a_resume(rates, default, expected):
    def build():
        groups = [{"params": [torch.zeros(1)]} | ({"lr": rate} if rate else {}) for rate in rates]
        return torch.optim.SGD(groups, default)

    first, resumed = build(), build()
    set_lr(first, 0)
    resumed.load_state_dict(first.state_dict())
    set_lr(resumed, 2)
    assert [group["lr"] for group in resumed.param_groups] == pytest.approx(expected)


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
