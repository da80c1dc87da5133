"""The networks against torchvision's, and against published figures where torchvision has no such network."""

import pytest
import torch
import torchvision
from torch.utils.flop_counter import FlopCounterMode

import cifar10_resnet
import imagenet_alexnet
import imagenet_shufflenet
import imagenet_vgg16
from shufflenet import shuffle, shufflenet_v2
from tests.recipes.image_kit import on_meta  # noqa: F401


def net_of(module, flags="", classes=1000):
    return module.get_model(module.parse_arguments(["--fake", *flags.split()]), ["class"] * classes).module


def count(net):
    return sum(parameter.numel() for parameter in net.parameters())


def shapes(tensors):
    return {name: tensor.shape for name, tensor in dict(tensors).items()}


@pytest.mark.parametrize(
    ("module", "flags", "peer"),
    [
        (imagenet_vgg16, "", "vgg16"),
        (imagenet_vgg16, "--norm bn", "vgg16_bn"),
        (imagenet_shufflenet, "--v2", "shufflenet_v2_x0_5"),
        (imagenet_shufflenet, "--v2 -r 1", "shufflenet_v2_x1_0"),
        (imagenet_shufflenet, "--v2 -r 1.5", "shufflenet_v2_x1_5"),
        (imagenet_shufflenet, "--v2 -r 2", "shufflenet_v2_x2_0"),
    ],
)
@pytest.mark.usefixtures("on_meta")
def test_the_names_and_shapes_are_torchvisions(module, flags, peer):
    assert shapes(net_of(module, flags).state_dict()) == shapes(torchvision.models.get_model(peer).state_dict())


@pytest.mark.usefixtures("on_meta")
def test_group_norm_takes_the_place_of_batch_norm():
    net = net_of(imagenet_vgg16, "--norm gn")
    assert shapes(net.state_dict()) == shapes(torchvision.models.vgg16_bn().named_parameters())
    assert [layer.num_groups for layer in net.modules() if isinstance(layer, torch.nn.GroupNorm)] == [32] * 13


def test_shufflenet_v2_computes_what_torchvision_does():
    """In training mode, as fresh running statistics would let the signal fade to nothing."""
    ours, theirs = shufflenet_v2(0.5, 1000), torchvision.models.shufflenet_v2_x0_5()
    ours.load_state_dict(theirs.state_dict())
    images = torch.randn(4, 3, 64, 64)
    torch.testing.assert_close(ours(images), theirs(images), rtol=1e-3, atol=1e-3)


def test_the_shuffle_is_torchs():
    x = torch.randn(2, 12, 3, 5)
    assert torch.equal(shuffle(x, 3), torch.nn.functional.channel_shuffle(x, 3))


@pytest.mark.usefixtures("on_meta")
def test_alexnet_has_the_papers_layers():
    """Krizhevsky et al. (2012) round the total to 60 million, so it is summed here from their kernels."""
    kernels = [(96, 11 * 11 * 3), (256, 5 * 5 * 48), (384, 3 * 3 * 256), (384, 3 * 3 * 192), (256, 3 * 3 * 192)]
    dense = [(4096, 6 * 6 * 256), (4096, 4096), (1000, 4096)]
    assert count(net_of(imagenet_alexnet)) == sum(units * (inputs + 1) for units, inputs in kernels + dense)


@pytest.mark.parametrize("size", [63, 94, 95, 224])
def test_alexnets_head_fits_the_size(size):
    assert imagenet_alexnet.alexnet(5, size, width=2)(torch.zeros(1, 3, size, size)).shape == (1, 5)


@pytest.mark.parametrize(
    ("group", "ratio", "millions", "multiply_adds"),
    [(3, 0.5, 0.7, 38), (8, 0.5, 1.0, 40), (3, 1, 1.9, 138), (8, 1, 2.4, 138), (3, 2, 5.4, 524), (8, 2, 6.5, 522)],
)
def test_shufflenet_v1_has_its_authors_figures(group, ratio, millions, multiply_adds):
    """From the README of megvii-model/ShuffleNet-Series, which gives parameters to a tenth of a million."""
    net = net_of(imagenet_shufflenet, f"--group {group} -r {ratio}").eval()
    with FlopCounterMode(display=False) as counter, torch.no_grad():
        net(torch.zeros(1, 3, 224, 224))
    assert round((count(net) - len(net.fc.bias)) / 1e6, 1) == millions  # their head has no bias
    assert counter.get_total_flops() / 2e6 == pytest.approx(multiply_adds, rel=0.02)


@pytest.mark.parametrize(("group", "ratio"), [(1, 0.5), (2, 0.5), (4, 0.5), (8, 1.5)])
def test_shufflenet_v1s_other_widths_divide_into_their_groups(group, ratio):
    assert net_of(imagenet_shufflenet, f"--group {group} -r {ratio}", 5)(torch.zeros(2, 3, 8, 8)).shape == (2, 5)


@pytest.mark.parametrize(("n", "millions", "digits"), [(3, 0.27, 2), (5, 0.46, 2), (9, 0.85, 2), (18, 1.7, 1)])
@pytest.mark.usefixtures("on_meta")
def test_the_cifar_resnet_has_the_papers_figures(n, millions, digits):
    """He et al. (2015), to the digits that they give. Pre-activation moves the BatchNorms and adds hardly any."""
    assert round(count(net_of(cifar10_resnet, f"-n {n}", 10)) / 1e6, digits) == millions
