"""The networks, optimizers and synthetic data that the benchmarks train on."""

import functools
from collections.abc import Callable, Iterator

import torch
import torch.nn.functional as F
from torch import nn

from benchmarks.specs import EPOCH_STEPS, TrainingSpec

VOCABULARY, CONTEXT = 4096, 64


def tiny_mlp() -> nn.Module:
    return nn.Sequential(nn.Linear(32, 32), nn.ReLU(), nn.Linear(32, 10))


def narrow_mlp() -> nn.Module:
    return nn.Sequential(*(layer for _ in range(7) for layer in (nn.Linear(64, 64), nn.ReLU())), nn.Linear(64, 64))


def mlp() -> nn.Module:
    return nn.Sequential(nn.Linear(784, 1024), nn.ReLU(), nn.Linear(1024, 1024), nn.ReLU(), nn.Linear(1024, 10))


def convnet(channels: int = 32) -> nn.Module:
    def block(inputs: int, outputs: int) -> list[nn.Module]:
        return [nn.Conv2d(inputs, outputs, 3, padding=1), nn.BatchNorm2d(outputs), nn.ReLU(), nn.MaxPool2d(2)]

    head = [nn.Flatten(), nn.Linear(2 * channels * 7 * 7, 128), nn.ReLU(), nn.Linear(128, 10)]
    return nn.Sequential(*block(1, channels), *block(channels, 2 * channels), *head)


class Transformer(nn.Module):
    """A causal language model of pre-norm layers. It has no dropout, so that the engines' losses compare."""

    def __init__(self, layers: int = 4, width: int = 256, heads: int = 4) -> None:
        super().__init__()
        self.tokens, self.positions = nn.Embedding(VOCABULARY, width), nn.Embedding(CONTEXT, width)
        self.layers = nn.ModuleList(
            nn.TransformerEncoderLayer(width, heads, 4 * width, 0.0, "gelu", batch_first=True, norm_first=True)
            for _ in range(layers)
        )
        self.norm, self.head = nn.LayerNorm(width), nn.Linear(width, VOCABULARY)

    def forward(self, tokens: torch.Tensor) -> torch.Tensor:
        x = self.tokens(tokens) + self.positions(torch.arange(CONTEXT))
        mask = nn.Transformer.generate_square_subsequent_mask(CONTEXT)  # DDP would broadcast a buffer in every step
        for layer in self.layers:
            x = layer(x, mask, is_causal=True)
        return self.head(self.norm(x))


def from_torchvision(name: str, classes: int) -> nn.Module:
    import torchvision

    return torchvision.models.get_model(name, num_classes=classes)


# Each with the shape of its input.
NETS: dict[str, tuple[Callable[[], nn.Module], tuple[int, ...]]] = {
    "tiny": (tiny_mlp, (32,)),
    "narrow": (narrow_mlp, (64,)),
    "mlp": (mlp, (784,)),
    "convnet": (convnet, (1, 28, 28)),
    "transformer": (Transformer, (CONTEXT,)),
    "resnet18": (functools.partial(from_torchvision, "resnet18", 10), (3, 64, 64)),
    "resnet50": (functools.partial(from_torchvision, "resnet50", 1000), (3, 64, 64)),
}
OPTIMIZERS: dict[str, Callable[..., torch.optim.Optimizer]] = {
    "sgd": functools.partial(torch.optim.SGD, lr=0.002, momentum=0.9),
    "adam": torch.optim.Adam,
    "adamw": functools.partial(torch.optim.AdamW, lr=1e-4),
}


def make_data(net: str, rows: int) -> tuple[torch.Tensor, torch.Tensor]:
    """Return random inputs for the named network, and targets that it can learn something of."""
    if net == "transformer":
        frequencies = 1 / torch.arange(1, VOCABULARY + 1)  # Zipf's law, as in text
        text = torch.multinomial(frequencies, rows * (CONTEXT + 1), replacement=True).view(rows, -1)
        return text[:, :-1].contiguous(), text[:, 1:].contiguous()
    x = torch.randn(rows, *NETS[net][1])
    return x, x.flatten(1)[:, :10].argmax(1)


def criterion(logits: torch.Tensor, y: torch.Tensor) -> torch.Tensor:
    """Return the mean cross-entropy, for one label in each row or one for each of its tokens."""
    return F.cross_entropy(logits, y) if y.ndim == 1 else F.cross_entropy(logits.flatten(0, 1), y.flatten())


def loss_of(net: nn.Module, x: torch.Tensor, y: torch.Tensor) -> torch.Tensor:
    return criterion(net(x), y)


class Workload:
    """Holds the network and the data, which are the same in every process. It yields an epoch of one rank's batches."""

    def __init__(self, spec: TrainingSpec, rank: int) -> None:
        self.spec, self.rank = spec, rank
        torch.manual_seed(0)
        self.net, self.optimizer = NETS[spec.net][0](), OPTIMIZERS[spec.optimizer]
        self.x, self.y = make_data(spec.net, spec.rows)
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
