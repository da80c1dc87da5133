import numpy as np
import pytest
import torch
from PIL import Image
from torchvision.transforms import functional as reference

import towerflow as tf
from towerflow import dataset, imgaug

PICTURE = np.random.default_rng(0).integers(256, size=(30, 45, 3), dtype=np.uint8)


def save(path, pixels=PICTURE):
    path.parent.mkdir(parents=True, exist_ok=True)
    Image.fromarray(pixels).save(path, quality=95)


def test_a_folder_gives_rgb_images_and_skips_stray_files(tmp_path):
    for name in ("zebra/a.PNG", "ant/deep/ü b.png", "ant/._b.png", ".hidden/c.png"):
        save(tmp_path / name)
    (tmp_path / "ant/Thumbs.db").write_bytes(b"x")
    (tmp_path / "synsets.txt").write_text("x")
    flow = dataset.ImageFolder(tmp_path, shuffle=False)
    assert flow.classes == ["ant", "zebra"] and [label for _, label in flow] == [0, 1]
    assert all(np.array_equal(image, PICTURE) for image, _ in flow)


def test_given_classes_fix_the_labels(tmp_path):
    save(tmp_path / "b/1.png")
    assert [label for _, label in dataset.ImageFolder(tmp_path, classes=["c", "a", "b"])] == [2]
    with pytest.raises(ValueError, match="not among the 1 classes: b"):
        dataset.ImageFolder(tmp_path, classes=["a"])
    with pytest.raises(ValueError, match="No images"):
        dataset.ImageFolder(tmp_path / "b")


@pytest.mark.parametrize("kept", [0, 1000])
def test_a_cut_image_is_named_even_from_a_data_process(tmp_path, kept):
    save(path := tmp_path / "a/cut.jpg")
    path.write_bytes(path.read_bytes()[:kept])
    with pytest.raises(RuntimeError, match=r"cut\.jpg is empty, cut short"):
        list(tf.MultiProcessRunner(dataset.ImageFolder(tmp_path), 2, 1))


@pytest.mark.parametrize(
    ("step", "adjust", "factor"),
    [
        (imgaug.BrightnessScale((1.3, 1.3)), reference.adjust_brightness, 1.3),
        (imgaug.Contrast((0.6, 0.6), rgb=True), reference.adjust_contrast, 0.6),
        (imgaug.Saturation(0.4), reference.adjust_saturation, 1 + np.random.RandomState(1).uniform(-0.4, 0.4)),
    ],
)
@pytest.mark.parametrize("dtype", [np.uint8, np.float32])
def test_colour_steps_agree_with_torchvision(step, adjust, factor, dtype):
    step.seed(1)
    expected = adjust(torch.tensor(PICTURE).permute(2, 0, 1) / 255, factor).permute(1, 2, 0) * 255
    result = step.augment(PICTURE.astype(dtype))
    assert result.dtype == dtype
    np.testing.assert_allclose(result, expected, atol=1)


def test_lighting_adds_noise_along_the_eigenvectors():
    (step := imgaug.Lighting(0.1, [50, 0, 0], [[1, 0, 0], [2, 0, 0], [-1, 0, 0]])).seed(0)
    shifts = np.array([step.augment(np.full((1, 1, 3), 100, np.float32))[0, 0] - 100 for _ in range(2000)])
    np.testing.assert_allclose(shifts, shifts[:, :1] * [1, 2, -1], atol=1e-3)
    assert shifts[:, 0].std() == pytest.approx(5, rel=0.1)


def test_resize_crop_and_flip():
    assert imgaug.ResizeShortestEdge(15).augment(PICTURE).shape == (15, 23, 3)
    assert np.array_equal(imgaug.CenterCrop((9, 10)).augment(PICTURE), PICTURE[10:19, 17:27])
    assert np.array_equal(imgaug.Flip(horiz=True, prob=1).augment(PICTURE), PICTURE[:, ::-1])
    assert np.array_equal(imgaug.Flip(vert=True, prob=1).augment(PICTURE), PICTURE[::-1])
    with pytest.raises(ValueError, match="ResizeShortestEdge"):
        imgaug.CenterCrop(31).augment(PICTURE)


def test_random_crops_span_their_range_of_area_and_shape():
    coordinates = np.mgrid[:200, :200].transpose(1, 2, 0).astype(np.float32)
    (step := imgaug.GoogleNetRandomCropAndResize(target_shape=200)).seed(0)
    heights, widths = np.array([np.ptp(step.augment(coordinates), axis=(0, 1)) + 1 for _ in range(300)]).T
    areas, ratios = heights * widths / 200**2, widths / heights
    assert 0.075 < areas.min() < 0.12 and areas.max() > 0.9 and 0.73 < ratios.min() < 0.8 < 1.25 < ratios.max() < 1.37
    assert step.augment(np.zeros((1, 900, 3), np.uint8)).shape == (200, 200, 3)


def test_augmentation_follows_the_flows_seed_and_spares_the_source():
    def run(seed):
        steps = [imgaug.MapImage(lambda image: image.__iadd__(1)), imgaug.RandomOrderAug([imgaug.Saturation()])]
        (flow := tf.AugmentImageComponent(tf.DataFromList([[PICTURE]] * 3), steps)).seed(seed)
        return [image.tobytes() for _ in range(2) for (image,) in flow]

    assert run(1) == run(1) != run(2) and len(set(run(1))) == 6
