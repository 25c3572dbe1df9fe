"""Optimizers and syncs as users write them, rightly and wrongly."""

import random
from collections import defaultdict, deque

import torch
import torch.distributed as dist

from common.sync import Sync, data_parallel


class Untidy(torch.optim.Optimizer):
    """It keeps state wherever torch's own loading would lose it."""

    def __init__(self, groups, lr=0.01, weight_decay=0.0, momentum=0.5):
        self.inner = torch.optim.SGD(groups, lr, 0.9, weight_decay=weight_decay)
        super().__init__(self.inner.param_groups, {"momentum": momentum, "calls": 0})
        self.steps, self.noise = 0, torch.Generator().manual_seed(0)

    @torch.no_grad()
    def step(self):
        self.steps += 1
        for group in self.param_groups:
            group["calls"] += 1
            group["momentum"] *= 0.9
            for parameter in group["params"]:
                state = self.state[parameter]
                state.setdefault("mean", torch.zeros_like(parameter, dtype=torch.bfloat16)).lerp_(
                    parameter.grad.bfloat16(), 0.3
                )
                flips = state.setdefault("flips", [torch.zeros((), dtype=torch.int64)])[0].bitwise_xor_(1)
                noise = torch.randn(parameter.shape, generator=self.noise) / self.steps / group["calls"]
                parameter.grad += state["mean"] * flips + 0.01 * noise
        self.inner.step()


class Unshared(torch.optim.Optimizer):
    def __init__(self, groups, lr=0.1, weight_decay=0.0, passes_on=False):
        super().__init__(groups, {"lr": lr})
        self.parts, self.passes_on = [torch.optim.SGD(group["params"], lr) for group in groups], passes_on

    def step(self):
        for part, group in zip(self.parts, self.param_groups, strict=True):
            part.param_groups[0].update({"lr": group["lr"]} if self.passes_on else {})
            part.step()


class OwnRate(torch.optim.SGD):
    def __init__(self, groups, lr=0.1, weight_decay=0.0):
        super().__init__(groups)
        self.lr = lr


class OnParameters(torch.optim.SGD):
    def step(self):
        for parameter in self.param_groups[0]["params"]:
            parameter.last = parameter.grad


class Noisy(torch.optim.SGD):
    def step(self):
        for parameter in self.param_groups[0]["params"]:
            parameter.grad += torch.randn_like(parameter)
        super().step()


class Mean(Sync):
    def reduce_gradients(self, gradients):
        self.all_reduce_mean(gradients.values())


class OwnDdp(Sync):
    def __init__(self, model, world):
        super().__init__(model, world)
        self.module = data_parallel(model, world, deterministic=True)


class Periodic(Sync):
    def after_update(self, global_step, lr):
        for parameter in self.model.parameters() if global_step % 3 == 2 else ():
            dist.all_reduce(parameter.data)
            parameter.data /= self.world.size


class Reporting(Periodic):
    def metrics(self):
        return {"rounds": 1}


class SharedTensor(Periodic):
    def __init__(self, model, world):
        super().__init__(model, world)
        self.shared_state = {"momentum": torch.zeros(1)}


class Forgetful(Sync):
    """All its state is made in the steps."""

    def __init__(self, model, world):
        super().__init__(model, world)
        self.by_id, self.by_parameter = defaultdict(float), {}
        self.norms, self.noise = deque(maxlen=2), None

    def reduce_gradients(self, gradients):
        self.noise = self.noise or torch.Generator().manual_seed(self.world.rank)
        self.count = getattr(self, "count", 0) + 1
        self.norms.append(next(iter(gradients.values())).norm())
        for parameter in self.model.parameters():
            self.by_id[id(parameter)] += 0.01
            last, self.by_parameter[parameter] = self.by_parameter.get(parameter, 0), parameter.grad.clone()
            parameter.grad += self.by_id[id(parameter)] * last * torch.rand((), generator=self.noise)
            parameter.grad *= 1 + sum(self.norms) / self.count / 100
        self.all_reduce_mean(gradients.values())
        return 7


class Drifting(Sync):
    def reduce_gradients(self, gradients):
        return 1


class Returning(Sync):
    def reduce_gradients(self, gradients):
        return {name: gradient.sign() for name, gradient in gradients.items()}


class Replacing(Sync):
    def reduce_gradients(self, gradients):
        gradients.update({name: gradient.sign() for name, gradient in gradients.items()})


class Misspelt(Sync):
    def after_step(self, global_step, lr):
        self.all_reduce_mean(self.model.parameters())


class OnCopies(Sync):
    def after_update(self, global_step, lr):
        self.all_reduce_mean([parameter.clone() for parameter in self.model.parameters()])


class ShortHook(Sync):
    def after_update(self):
        pass


class NoSuper(Periodic):
    def __init__(self, model, world):
        pass


class NoWorld(Periodic):
    def __init__(self, model):
        pass


class Unsavable(Periodic):
    def __init__(self, model, world):
        super().__init__(model, world)
        self.draws = random.Random(0)


def number(*given, lr=0.1, weight_decay=0):
    return 1


def only_matrices(groups, lr=0.1, weight_decay=0):
    return torch.optim.SGD([parameter for parameter in groups[0]["params"] if parameter.ndim > 1], lr)


def flattening(groups, lr=0.1, weight_decay=0):
    return torch.optim.SGD([parameter for group in groups for parameter in group["params"]], lr)
