"""The networks, optimizers and synthetic data that the benchmarks train on."""

import functools
from collections.abc import Callable, Iterator

import torch
import torch.nn.functional as F
from torch import nn

from benchmarks.specs import EPOCH_STEPS, TrainingSpec


def tiny_mlp() -> nn.Module:
    return nn.Sequential(nn.Linear(32, 32), nn.ReLU(), nn.Linear(32, 10))


def mlp() -> nn.Module:
    return nn.Sequential(nn.Linear(784, 1024), nn.ReLU(), nn.Linear(1024, 1024), nn.ReLU(), nn.Linear(1024, 10))


def convnet(channels: int = 32) -> nn.Module:
    def block(inputs: int, outputs: int) -> list[nn.Module]:
        return [nn.Conv2d(inputs, outputs, 3, padding=1), nn.BatchNorm2d(outputs), nn.ReLU(), nn.MaxPool2d(2)]

    head = [nn.Flatten(), nn.Linear(2 * channels * 7 * 7, 128), nn.ReLU(), nn.Linear(128, 10)]
    return nn.Sequential(*block(1, channels), *block(channels, 2 * channels), *head)


def from_torchvision(name: str, classes: int) -> nn.Module:
    import torchvision

    return torchvision.models.get_model(name, num_classes=classes)


# Each with the shape of its input.
NETS: dict[str, tuple[Callable[[], nn.Module], tuple[int, ...]]] = {
    "tiny": (tiny_mlp, (32,)),
    "mlp": (mlp, (784,)),
    "convnet": (convnet, (1, 28, 28)),
    "resnet18": (functools.partial(from_torchvision, "resnet18", 10), (3, 64, 64)),
    "resnet50": (functools.partial(from_torchvision, "resnet50", 1000), (3, 64, 64)),
}
OPTIMIZERS: dict[str, Callable[..., torch.optim.Optimizer]] = {
    "sgd": functools.partial(torch.optim.SGD, lr=0.002, momentum=0.9),
    "adam": torch.optim.Adam,
    "adamw": functools.partial(torch.optim.AdamW, lr=1e-4),
}


def loss_of(net: nn.Module, x: torch.Tensor, y: torch.Tensor) -> torch.Tensor:
    return F.cross_entropy(net(x), y)


class Workload:
    """Holds the network and the data, which are the same in every process. It yields an epoch of one rank's batches."""

    def __init__(self, spec: TrainingSpec, rank: int) -> None:
        self.spec, self.rank = spec, rank
        build, shape = NETS[spec.net]
        torch.manual_seed(0)
        self.net, self.optimizer = build(), OPTIMIZERS[spec.optimizer]
        self.x = torch.randn(spec.rows, *shape)
        self.y = self.x.flatten(1)[:, :10].argmax(1)
        self._shuffler = torch.Generator().manual_seed(0)

    def __len__(self) -> int:
        return EPOCH_STEPS * self.spec.towers // self.spec.devices

    def __iter__(self) -> Iterator[tuple[torch.Tensor, torch.Tensor]]:
        spec, x, y = self.spec, self.x, self.y
        for _ in range(EPOCH_STEPS // spec.steps_of_data):
            order = torch.randperm(spec.rows, generator=self._shuffler) if spec.shuffle else torch.arange(spec.rows)
            for rows in order.view(spec.steps_of_data, spec.devices, -1)[:, self.rank].reshape(-1, spec.batch):
                yield x[rows], y[rows]

    @torch.no_grad()
    def loss_now(self) -> float:
        """Return the loss on the first quarter of the data. It comes after the last turn, so no step pays for it."""
        rows = self.spec.rows // 4
        return float(loss_of(self.net, self.x[:rows], self.y[:rows]))
