"""What both engines' Fashion-MNIST jobs share. Their arguments are the epochs, and the steps in each."""

import sys

import torch

from peers.work import convnet

BATCH, VALIDATION_BATCH = 64, 250  # for each process
RATE, LAST_RATE, EPOCHS_AT_RATE = 1e-3, 1e-4, 2  # the lower rate steadies the final accuracy


def length() -> tuple[int, int]:
    epochs, steps = map(int, sys.argv[1:])
    return epochs, steps


def network() -> torch.nn.Module:
    torch.manual_seed(0)
    return convnet(channels=16)
