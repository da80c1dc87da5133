"""ShuffleNet v1 and v2. The parameters of v2 have torchvision's names, so that its weights load."""

import math
from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import nn

V1_WIDTHS = {1: 144, 2: 200, 3: 240, 4: 272, 8: 384}  # of the first stage at ratio 1, by the number of groups
V2_WIDTHS = {0.5: 48, 1: 116, 1.5: 176, 2: 244}  # of the first stage, by ratio


def normalised(inputs: int, outputs: int, kernel: int = 1, stride: int = 1, groups: int = 1) -> list[nn.Module]:
    layer = nn.Conv2d(inputs, outputs, kernel, stride, kernel // 2, groups=groups, bias=False)
    nn.init.kaiming_normal_(layer.weight, nonlinearity="relu")
    return [layer, nn.BatchNorm2d(outputs)]


def activated(inputs: int, outputs: int, kernel: int = 1, stride: int = 1, groups: int = 1) -> list[nn.Module]:
    return [*normalised(inputs, outputs, kernel, stride, groups), nn.ReLU(inplace=True)]


def depthwise(channels: int, stride: int) -> list[nn.Module]:
    return normalised(channels, channels, 3, stride, groups=channels)


def shuffle(x: torch.Tensor, groups: int) -> torch.Tensor:
    """Deals each group's channels out over all groups. With the channels last, that layout is kept."""
    return x.movedim(1, 3).unflatten(3, (groups, -1)).transpose(3, 4).flatten(3).movedim(3, 1)


class UnitV1(nn.Module):
    """A residual unit of grouped convolutions, with a channel shuffle between them."""

    def __init__(self, inputs: int, outputs: int, stride: int, groups: int, is_first: bool) -> None:
        super().__init__()
        self.stride, self.groups = stride, groups
        middle, added = outputs // 4, outputs if stride == 1 else outputs - inputs
        self.narrow = nn.Sequential(*activated(inputs, middle, groups=1 if is_first else groups))
        self.widen = nn.Sequential(*depthwise(middle, stride), *normalised(middle, added, groups=groups))

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        y = self.widen(shuffle(self.narrow(x), self.groups))
        return (x + y if self.stride == 1 else torch.cat([F.avg_pool2d(x, 3, 2, 1), y], 1)).relu_()


class UnitV2(nn.Module):
    """A unit that transforms half of the channels, passes the other half on, and shuffles them."""

    def __init__(self, inputs: int, outputs: int, stride: int) -> None:
        super().__init__()
        self.stride, half = stride, outputs // 2
        self.branch1 = nn.Sequential(*([*depthwise(inputs, 2), *activated(inputs, half)] if stride == 2 else []))
        first = activated(inputs if stride == 2 else half, half)
        self.branch2 = nn.Sequential(*first, *depthwise(half, stride), *activated(half, half))

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        left, right = (x, x) if self.stride == 2 else x.chunk(2, 1)
        return shuffle(torch.cat([self.branch1(left), self.branch2(right)], 1), 2)


class ShuffleNet(nn.Sequential):
    """A stem, then stages of 4, 8 and 4 units, each twice as wide as the last, and `top` channels if given."""

    def __init__(self, unit: Callable[[int, int, int], nn.Module], stem: int, width: int, top: int, classes: int):
        super().__init__()
        self.conv1 = nn.Sequential(*activated(3, stem, 3, stride=2))
        self.maxpool = nn.MaxPool2d(3, 2, 1)
        channels = stem
        for stage, count in enumerate((4, 8, 4)):
            first = unit(channels, channels := width << stage, 2)
            rest = [unit(channels, channels, 1) for _ in range(count - 1)]
            self.add_module(f"stage{stage + 2}", nn.Sequential(first, *rest))
        if top:
            self.conv5 = nn.Sequential(*activated(channels, top))
        self.pool = nn.Sequential(nn.AdaptiveAvgPool2d(1), nn.Flatten())
        self.fc = nn.Linear(top or channels, classes)


def shufflenet_v1(ratio: float, groups: int, classes: int) -> nn.Module:
    """Return ShuffleNet v1. Its widths are rounded up until every grouped convolution divides evenly."""
    stem = groups * math.ceil(24 * ratio / groups)
    width = 4 * groups * math.ceil(V1_WIDTHS[groups] * ratio / (4 * groups))

    def unit(inputs: int, outputs: int, stride: int) -> nn.Module:
        return UnitV1(inputs, outputs, stride, groups, is_first=inputs == stem)  # the stem is too narrow to group

    return ShuffleNet(unit, stem, width, 0, classes)


def shufflenet_v2(ratio: float, classes: int) -> nn.Module:
    """Return ShuffleNet v2 for one of the ratios in `V2_WIDTHS`."""
    return ShuffleNet(UnitV2, 24, V2_WIDTHS[ratio], 2048 if ratio == 2 else 1024, classes)
