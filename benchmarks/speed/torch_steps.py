"""Training steps in PyTorch, all with its fused Adam."""

import itertools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torchjd import aggregation, autojac

from benchmarks.speed import torch_models
from benchmarks.speed.workloads import Workload


def _summed(model: Any, z: Tensor, y: Tensor) -> None:
    torch.stack(model.losses(z, y)).sum().backward()


def _torchjd(model: Any, z: Tensor, y: Tensor) -> None:
    losses, shared = model.losses(z, y), list(model.encoder.parameters())
    if shared:
        own = [head.parameters() for head in model.heads]
        autojac.mtl_backward(losses, features=z, tasks_params=own, shared_params=shared)
    else:
        shared = list(model.parameters())
        autojac.backward(losses, inputs=shared)
    autojac.jac_to_grad(shared, aggregation.MGDA())


def _min_norm(rows: Tensor) -> Tensor:
    gramian = rows @ rows.T
    if len(rows) > 2:
        return aggregation.MGDAWeighting()(gramian)
    weights = (gramian.diag().flip(0) - gramian[0, 1]).clamp(min=1e-30)
    return weights / weights.sum()


def _mgda_ub(model: Any, z: Tensor, y: Tensor) -> None:
    """One backward pass for all the heads, each on its own copy of z, and one for the encoder."""
    if not z.requires_grad:  # No encoder: plain MGDA.
        params = list(model.parameters())
        each = [
            torch.autograd.grad(loss, params, retain_graph=True, materialize_grads=True)
            for loss in model.losses(z, y)
        ]
        rows = torch.stack([torch.cat([g.flatten() for g in row]) for row in each])
        for param, grad in zip(
            params, (_min_norm(rows) @ rows).split([p.numel() for p in params]), strict=True
        ):
            param.grad = grad.view_as(param)
        return
    copies = [z.detach().requires_grad_() for _ in model.heads]
    pairs = enumerate(zip(model.heads, copies, strict=True))
    torch.autograd.backward([model.loss(task, head(copy), y) for task, (head, copy) in pairs])
    grads: Any = [copy.grad for copy in copies]
    rows = torch.stack(grads).flatten(1)
    z.backward((_min_norm(rows) @ rows).view(z.shape))


BACKWARDS = {"torch": _summed, "torchjd": _torchjd, "torch_mgda_ub": _mgda_ub}


class Step:
    """Calling it queues a step on the next batch. `size` is the JAX model's parameter count."""

    def __init__(self, workload: Workload, name: str, batches: Sequence[Any], size: int) -> None:
        self.device = "cuda" if torch.cuda.is_available() else "cpu"
        torch.manual_seed(0)
        torch.set_flush_denormal(True)  # As XLA does.
        torch.set_float32_matmul_precision("high" if self.device == "cuda" else "highest")  # Ditto.
        self.layout = self._layout(workload.kind, name)
        self.model = torch_models.build(workload).to(self.device, memory_format=self.layout)
        assert sum(p.numel() for p in self.model.parameters()) == size, "the two models differ"
        self.optimizer = torch.optim.Adam(self.model.parameters(), 1e-3, fused=True)
        self.backward = BACKWARDS[name]
        self.batches = itertools.cycle([tuple(map(self._convert, batch)) for batch in batches])

    def _layout(self, kind: str, name: str) -> Any:
        """The faster layout that works.

        On CUDA, TorchJD's `vmap` refuses channels-last, and so does fused Adam with one channel.
        """
        if self.device == "cuda":
            planar = name == "torchjd" or kind == "lenet"
        else:
            planar = (kind, name) == ("resnet", "torchjd")
        return torch.contiguous_format if planar else torch.channels_last

    def _convert(self, array: Any) -> Tensor:
        tensor = torch.tensor(array, device=self.device)
        if tensor.ndim != 4:
            return tensor
        # `contiguous` would keep the strides of an image with one channel, which fit both layouts.
        return tensor.movedim(-1, 1).clone(memory_format=self.layout)

    def __call__(self) -> Step:
        x, y = next(self.batches)
        self.optimizer.zero_grad()
        self.backward(self.model, self.model.encoder(x), y)
        self.optimizer.step()
        return self

    def block_until_ready(self) -> None:
        if self.device == "cuda":
            torch.cuda.synchronize()
