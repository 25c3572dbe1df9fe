"""mL-BFGS: A Momentum-based L-BFGS for Distributed Large-Scale Neural Network Optimization (Niu, Fabian, Lee,
Soltanolkotabi and Avestimehr, TMLR 2023).

L-BFGS learns curvature from how the gradient changes with the parameters, which the noise of mini-batches drowns.
mL-BFGS takes those changes from running means of both, many steps apart, and damps them. By blocks, each part of the
model has an inverse Hessian of its own.

    optimizer = MLBFGS(model.parameters(), lr=0.1)
    optimizer = BlockMLBFGS(model.parameters(), [stage.parameters() for stage in stages], lr=0.1)

This file needs only torch. The inverse Hessian is applied in the compact form of Byrd, Nocedal and Schnabel (1994),
which is two matrix-vector products. Only a step that forms a pair makes the host wait for the device.
"""

import math
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
from torch.optim.optimizer import ParamsT

State = dict[str, Any]
_LOWEST_CURVATURE = 0.01
_VECTORS = ("mean_x", "mean_g", "marked_x", "marked_g")


class MLBFGS(torch.optim.Optimizer):
    """One inverse Hessian for all parameters: the paper's SLIM.

    Every `update_freq` steps, the changes of the running means of the parameters (decay `mm_p`) and of the gradients
    (`mm_g`) form a pair, and the newest `history` pairs count. A direction is shortened if its product with the
    gradient exceeds `grad_clip`, unless that is 0. Parameter groups may differ in `lr`, `momentum` and `weight_decay`.
    """

    highest_curvature = 1.0
    _vectors: Sequence[torch.Tensor] = ()  # what a step works in, kept because new memory is slow

    def __init__(
        self,
        params: ParamsT,
        lr: float = 0.1,
        momentum: float = 0.9,
        weight_decay: float = 0.0,
        *,
        mm_p: float = 0.9,
        mm_g: float = 0.9,
        update_freq: int = 200,
        history: int = 20,
        damping: float = 0.2,
        grad_clip: float = 0.05,
    ) -> None:
        if min(update_freq, history) < 1 or not all(0 <= share <= 1 for share in (mm_p, mm_g, damping)):
            raise ValueError("update_freq and history must be at least 1, and mm_p, mm_g and damping from 0 to 1")
        shared = {"mm_p": mm_p, "mm_g": mm_g, "update_freq": update_freq, "history": history, "damping": damping}
        super().__init__(
            params, {"lr": lr, "momentum": momentum, "weight_decay": weight_decay, "grad_clip": grad_clip, **shared}
        )

    @property
    def blocks(self) -> list[list[torch.Tensor]]:
        """The parameters that share an inverse Hessian."""
        return [self._parameters()]

    def memory_bytes(self) -> int:
        """Of the state, and of the one vector that a step works in."""
        in_blocks = sum(parameter.nbytes for block in self.blocks for parameter in block)
        return (2 * self._options["history"] + len(_VECTORS)) * in_blocks + 2 * sum(
            p.nbytes for p in self._parameters()
        )

    def diagnostics(self) -> dict[str, float]:
        """The norm of the last direction, and for each block's newest pair s·y, H₀, and μ before and after damping."""
        figures = {"direction_norm": float(_norm(self._vectors)) if self._vectors else math.nan}
        for number, block in enumerate(self.blocks):
            suffix = f"_{number}" if len(self.blocks) > 1 else ""
            figures |= {name + suffix: value for name, value in self.state[block[0]].get("figures", {}).items()}
        return figures

    @torch.no_grad()
    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        with torch.enable_grad():
            loss = closure() if closure else None
        if all(parameter.grad is None for parameter in self._parameters()):
            return loss
        blocks = self.blocks
        in_blocks = {parameter for block in blocks for parameter in block}
        outside = [parameter for parameter in self._parameters() if parameter not in in_blocks]
        vectors, directions = self._flat_gradients([*blocks, outside] if outside else blocks)
        states = [self._track(block, vector) for block, vector in zip(blocks, vectors, strict=False)]

        groups = [
            (group, [p for p in group["params"] if p.grad is not None and p in directions])
            for group in self.param_groups
        ]
        for group, parameters in groups:
            if parameters and group["weight_decay"]:
                torch._foreach_add_([directions[p] for p in parameters], parameters, alpha=group["weight_decay"])
        if any(state["pairs"] for state in states):
            for state, vector in zip(states, vectors, strict=False):
                apply_inverse_hessian(state, vector)
            torch._foreach_mul_(vectors, self._scale(vectors, directions))

        for group, parameters in groups:
            for parameter in parameters:
                if "momentum_buffer" not in self.state[parameter]:
                    self.state[parameter]["momentum_buffer"] = torch.zeros_like(parameter)
            if buffers := [self.state[parameter]["momentum_buffer"] for parameter in parameters]:
                torch._foreach_mul_(buffers, group["momentum"])
                torch._foreach_add_(buffers, [directions[parameter] for parameter in parameters])
                torch._foreach_add_(parameters, buffers, alpha=-group["lr"])
        return loss

    @property
    def _options(self) -> dict[str, Any]:
        return self.param_groups[0]

    def _parameters(self) -> list[torch.Tensor]:
        return [parameter for group in self.param_groups for parameter in group["params"] if parameter.requires_grad]

    def _flat_gradients(
        self, parts: list[list[torch.Tensor]]
    ) -> tuple[list[torch.Tensor], dict[torch.Tensor, torch.Tensor]]:
        """A vector for each part, and each parameter's view of it."""
        sizes = [sum(parameter.numel() for parameter in part) for part in parts]
        if sizes != [len(vector) for vector in self._vectors]:
            self._vectors = [part[0].new_empty(size) for part, size in zip(parts, sizes, strict=True)]
        views: dict[torch.Tensor, torch.Tensor] = {}
        for part, vector in zip(parts, self._vectors, strict=True):
            views.update(zip(part, _views(vector, part), strict=True))
        torch._foreach_copy_(list(views.values()), [torch.zeros_like(p) if p.grad is None else p.grad for p in views])
        return list(self._vectors), views

    def _track(self, block: list[torch.Tensor], gradient: torch.Tensor) -> State:
        """Update a block's running means, and its pairs if it is time. Its state is that of its first parameter."""
        state, options = self.state[block[0]], self._options
        strides = [_strides(parameter) for parameter in block]
        if "mean_x" in state and len(state["mean_x"]) == len(gradient):
            if state.get("strides") != strides:
                _rearrange(state, block)
            self._average(state, block, gradient)
        else:  # the first step, or the first with more parameters
            state.update({name: torch.zeros_like(gradient) for name in _VECTORS}, steps=0)
            state.update(empty_history(options["history"], gradient))
            torch._foreach_copy_(_views(state["mean_x"], block), block)
            state["mean_g"].copy_(gradient)
        state["strides"] = strides
        state["steps"] += 1
        if state["steps"] % options["update_freq"] == 0:
            if state["steps"] > options["update_freq"]:
                # The old marks are done with, so the pair is formed in their memory.
                s = torch.sub(state["mean_x"], state["marked_x"], out=state["marked_x"])
                y = torch.sub(state["mean_g"], state["marked_g"], out=state["marked_g"])
                self._form_pair(state, s, y)
            self._mark(state, gradient)
        return state

    def _average(self, state: State, block: list[torch.Tensor], gradient: torch.Tensor) -> None:
        torch._foreach_lerp_(_views(state["mean_x"], block), block, 1 - self._options["mm_p"])
        state["mean_g"].lerp_(gradient, 1 - self._options["mm_g"])

    def _mark(self, state: State, gradient: torch.Tensor) -> None:
        state["marked_x"].copy_(state["mean_x"])
        state["marked_g"].copy_(state["mean_g"])

    def _form_pair(self, state: State, s: torch.Tensor, y: torch.Tensor, least_product: float = 1e-4) -> None:
        """Damp y, so that the curvature μ along s stays within bounds, and keep the pair if it is sound."""
        ss, sy = torch.stack([s @ s, s @ y]).tolist()
        if not (0 < ss < math.inf and math.isfinite(sy)):
            return
        curvature, kept = sy / ss, 1.0
        if curvature < _LOWEST_CURVATURE:
            kept = (1 - _LOWEST_CURVATURE) / (1 - curvature)
        elif curvature > self.highest_curvature:
            kept = (self.highest_curvature - 1) / (curvature - 1)
        y.lerp_(s, 1 - min(kept, 1 - self._options["damping"]))
        sy, yy = torch.stack([s @ y, y @ y]).tolist()
        if sy > 0 and sy >= least_product and 0 < yy < math.inf:
            add_pair(state, s, y)
            state["figures"] = {"sy": sy, "h0": sy / yy, "mu_before": curvature, "mu_after": sy / ss}

    def _scale(self, vectors: list[torch.Tensor], directions: dict[torch.Tensor, torch.Tensor]) -> torch.Tensor:
        if not self._options["grad_clip"]:
            return vectors[0].new_ones(())
        products = [_dot(p.grad, view) for p, view in directions.items() if p.grad is not None]
        product, bound = torch.stack(products).sum(), self._options["grad_clip"]
        return torch.where(product > bound, (bound / product).sqrt(), 1)


class BlockMLBFGS(MLBFGS):
    """One inverse Hessian for each of `blocks`, and directions of unit length: the paper's block-wise mL-BFGS.

    Parameters in no block follow their gradient, scaled alike. `mmm` is the share of the last pair in a new one.
    """

    highest_curvature = 1.5

    def __init__(
        self,
        params: ParamsT,
        blocks: Iterable[Iterable[torch.Tensor]] | None = None,
        lr: float = 0.1,
        momentum: float = 0.9,
        weight_decay: float = 0.0,
        *,
        mmm: float = 0.8,
        **options: Any,
    ) -> None:
        super().__init__(params, lr, momentum, weight_decay, **options)
        self.defaults["mmm"] = mmm
        for group in self.param_groups:
            group.setdefault("mmm", mmm)
        trained = self._parameters()
        self._blocks = [[p for p in block if p.requires_grad] for block in ([trained] if blocks is None else blocks)]
        members = [parameter for block in self._blocks for parameter in block]
        if not (members and all(self._blocks)) or len(set(members) & set(trained)) < len(members):
            raise ValueError("each block needs parameters that are in `params` and in no other block")

    def __getstate__(self) -> dict[str, Any]:
        return {**super().__getstate__(), "_blocks": self._blocks}

    @property
    def blocks(self) -> list[list[torch.Tensor]]:
        return self._blocks

    def _average(self, state: State, block: list[torch.Tensor], gradient: torch.Tensor) -> None:
        torch._foreach_add_(_views(state["mean_x"].mul_(self._options["mm_p"]), block), block)
        torch.add(gradient, state["mean_g"], alpha=self._options["mm_g"], out=state["mean_g"])

    def _mark(self, state: State, gradient: torch.Tensor) -> None:
        super()._mark(state, gradient)
        state["mean_g"].copy_(gradient)

    def _form_pair(self, state: State, s: torch.Tensor, y: torch.Tensor, least_product: float = 0.0) -> None:
        if state["pairs"]:
            last_pair = state["history"][(state["pairs"] - 1) % len(state["history"])]
            torch._foreach_lerp_([s, y], list(last_pair), self._options["mmm"])
        super()._form_pair(state, s, y, least_product)

    def _scale(self, vectors: list[torch.Tensor], directions: dict[torch.Tensor, torch.Tensor]) -> torch.Tensor:
        norm = _norm(vectors[: len(self._blocks)])
        return torch.where(norm > 0, 1 / norm, 1)


def empty_history(pairs: int, like: torch.Tensor) -> State:
    """`history` is a ring of (s, y). `gram` holds the products of its vectors, and `middle` follows from those."""
    squares = {name: like.new_zeros(2 * pairs, 2 * pairs) for name in ("gram", "middle")}
    return {"history": like.new_zeros(pairs, 2, len(like)), "pairs": 0, "h0": 1.0, **squares}


def add_pair(state: State, s: torch.Tensor, y: torch.Tensor) -> None:
    """Put the pair in the place of the oldest, and work out H = h0·I + Wᵀ·middle·W, where W is the history."""
    capacity = len(state["history"])
    slot, state["pairs"] = state["pairs"] % capacity, state["pairs"] + 1
    rows = _rows(state)
    for row, vector in ((2 * slot, s), (2 * slot + 1, y)):
        rows[row] = vector
    for row, vector in ((2 * slot, s), (2 * slot + 1, y)):
        state["gram"][row, : len(rows)] = state["gram"][: len(rows), row] = rows @ vector

    gram = state["gram"].to("cpu", torch.float64)
    s_rows = 2 * (torch.arange(state["pairs"] - len(rows) // 2, state["pairs"]) % capacity)  # oldest first
    y_rows = s_rows + 1
    sy, yy = gram[s_rows[:, None], y_rows], gram[y_rows[:, None], y_rows]
    state["h0"] = h0 = (sy[-1, -1] / yy[-1, -1]).item()
    inverse = torch.linalg.solve_triangular(sy.triu(), torch.eye(len(sy), dtype=sy.dtype), upper=True)
    middle = torch.zeros_like(gram)
    middle[s_rows[:, None], s_rows] = inverse.T @ (sy.diag().diag() + h0 * yy) @ inverse
    middle[s_rows[:, None], y_rows] = -h0 * inverse.T
    middle[y_rows[:, None], s_rows] = -h0 * inverse
    state["middle"].copy_(middle)


def apply_inverse_hessian(state: State, vector: torch.Tensor) -> None:
    """In place."""
    if state["pairs"]:
        rows = _rows(state)
        products = (rows @ vector[:, None])[:, 0]  # as a matrix, which the CPU's BLAS reads faster
        vector.addmv_(rows.T, state["middle"][: len(rows), : len(rows)] @ products, beta=state["h0"])


def _rows(state: State) -> torch.Tensor:
    return state["history"][: state["pairs"]].flatten(0, 1)


def _views(vector: torch.Tensor, parameters: list[torch.Tensor]) -> list[torch.Tensor]:
    """Each in its parameter's memory format, or the foreach functions would launch a kernel for each tensor."""
    pieces = vector.split([parameter.numel() for parameter in parameters])
    return [piece.as_strided(p.shape, _strides(p)) for piece, p in zip(pieces, parameters, strict=True)]


def _strides(parameter: torch.Tensor) -> tuple[int, ...]:
    is_dense = parameter.is_contiguous() or parameter.is_contiguous(memory_format=torch.channels_last)
    return (parameter if is_dense else torch.empty_like(parameter, device="meta")).stride()


def _rearrange(state: State, block: list[torch.Tensor]) -> None:
    """Bring the vectors into the parameters' memory format. A state without `strides` is in the contiguous one."""
    sizes, saved = [parameter.numel() for parameter in block], state.get("strides")
    for vector in (*(state[name] for name in _VECTORS), *_rows(state)):
        for number, (view, piece) in enumerate(zip(_views(vector, block), vector.clone().split(sizes), strict=True)):
            view.copy_(piece.as_strided(view.shape, saved[number]) if saved else piece.view(view.shape))


def _dot(gradient: torch.Tensor, view: torch.Tensor) -> torch.Tensor:
    in_memory_order = sorted(range(view.ndim), key=view.stride, reverse=True)  # so that flattening copies nothing
    return gradient.permute(in_memory_order).flatten() @ view.permute(in_memory_order).flatten()


def _norm(vectors: Sequence[torch.Tensor]) -> torch.Tensor:
    return torch.stack([vector @ vector for vector in vectors]).sum().sqrt()
