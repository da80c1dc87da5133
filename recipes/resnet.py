"""ResNet-18 to -152, with the parameter names of torchvision and timm so that their weights load."""

import torch
from torch import nn

# For each depth, this gives the blocks in each stage and whether they are bottlenecks.
DEPTHS = {
    18: ((2, 2, 2, 2), False),
    34: ((3, 4, 6, 3), False),
    50: ((3, 4, 6, 3), True),
    101: ((3, 4, 23, 3), True),
    152: ((3, 8, 36, 3), True),
}


def convolution(inputs: int, outputs: int, kernel: int, stride: int = 1) -> nn.Conv2d:
    """Return a convolution with He initialisation and no bias, which is padded to keep the size."""
    layer = nn.Conv2d(inputs, outputs, kernel, stride, padding=kernel // 2, bias=False)
    nn.init.kaiming_normal_(layer.weight, mode="fan_out", nonlinearity="relu")
    return layer


class Block(nn.Module):
    """A residual block of two 3x3 convolutions, or a bottleneck of three convolutions."""

    def __init__(self, inputs: int, width: int, stride: int, bottleneck: bool) -> None:
        super().__init__()
        self.outputs = 4 * width if bottleneck else width
        layers = (
            [(inputs, width, 1), (width, width, 3, stride), (width, self.outputs, 1)]
            if bottleneck
            else [(inputs, width, 3, stride), (width, width, 3)]
        )
        self.depth = len(layers)
        for number, layer in enumerate(layers, 1):
            self.add_module(f"conv{number}", convolution(*layer))
            self.add_module(f"bn{number}", norm := nn.BatchNorm2d(layer[1]))
        nn.init.zeros_(norm.weight)  # Each block starts as the identity.
        self.downsample: nn.Module = nn.Identity()
        if stride != 1 or inputs != self.outputs:
            self.downsample = nn.Sequential(convolution(inputs, self.outputs, 1, stride), nn.BatchNorm2d(self.outputs))

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        y = x
        for number in range(1, self.depth + 1):
            y = getattr(self, f"bn{number}")(getattr(self, f"conv{number}")(y if y is x else y.relu_()))
        return y.add_(self.downsample(x)).relu_()


class ResNet(nn.Module):
    """A ResNet with one of the `DEPTHS`, whose first stage is `width` channels wide."""

    def __init__(self, depth: int, classes: int, width: int = 64) -> None:
        super().__init__()
        stages, bottleneck = DEPTHS[depth]
        self.conv1 = convolution(3, width, 7, stride=2)
        self.bn1 = nn.BatchNorm2d(width)
        self.maxpool = nn.MaxPool2d(3, stride=2, padding=1)
        channels = width
        for stage, count in enumerate(stages):
            self.add_module(f"layer{stage + 1}", blocks := nn.Sequential())
            for index in range(count):
                blocks.append(block := Block(channels, width << stage, 2 if stage and not index else 1, bottleneck))
                channels = block.outputs
        self.fc = nn.Linear(channels, classes)
        nn.init.normal_(self.fc.weight, std=0.01)
        nn.init.zeros_(self.fc.bias)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        x = self.maxpool(self.bn1(self.conv1(x)).relu_())
        for stage in range(1, 5):
            x = getattr(self, f"layer{stage}")(x)
        return self.fc(x.mean((2, 3)))
