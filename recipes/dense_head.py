"""The network class of VGG and AlexNet, which share their fully connected layers."""

import torch
from torch import nn


class DenseHeadNet(nn.Module):
    """`features`, then two hidden layers with dropout. The parameters have the names of torchvision's VGG."""

    def __init__(self, features: list[nn.Module], inputs: int, hidden: int, classes: int) -> None:
        super().__init__()
        self.features = nn.Sequential(*features)
        self.classifier = nn.Sequential()
        for width in (inputs, hidden):
            self.classifier.extend([nn.Linear(width, hidden), nn.ReLU(inplace=True), nn.Dropout(0.5)])
        self.classifier.append(head := nn.Linear(hidden, classes))
        for layer in self.modules():
            if isinstance(layer, (nn.Conv2d, nn.Linear)):
                # By fan-in, so that narrow nets start as well as full ones. Dropout doubles the variance by itself.
                nn.init.kaiming_normal_(layer.weight, nonlinearity="relu" if layer.weight.ndim == 4 else "linear")
                assert layer.bias is not None
                nn.init.zeros_(layer.bias)
        nn.init.normal_(head.weight, std=0.01)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return self.classifier(self.features(x).flatten(1))
