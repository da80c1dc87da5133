import numpy as np
import pytest
import torch
from torchvision.transforms import functional as reference

import towerflow as tf
from towerflow import imgaug

PICTURE = np.random.default_rng(0).integers(256, size=(30, 45, 3), dtype=np.uint8)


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


def test_pasting_and_random_crops():
    pasted = imgaug.CenterPaste((33, 50)).augment(PICTURE)
    assert np.array_equal(pasted, np.pad(PICTURE, [(1, 2), (2, 3), (0, 0)]))
    (step := imgaug.RandomCrop((2, 3))).seed(0)
    crops = [step.augment(np.arange(20).reshape(4, 5)) for _ in range(200)]
    assert {int(crop[0, 0]) for crop in crops} == {0, 1, 2, 5, 6, 7, 10, 11, 12} and crops[0].shape == (2, 3)
    with pytest.raises(ValueError, match="30x45 does not fit on 40x40"):
        imgaug.CenterPaste(40).augment(PICTURE)


@pytest.mark.slow
def test_augmentors_that_a_map_calls_are_exact_in_threads_and_processes():
    (steps := imgaug.AugmentorList([imgaug.RandomCrop(9), imgaug.Saturation()])).reset_state()

    def run(stage, *workers):
        flow = stage(tf.DataFromList([[PICTURE]] * 12), *workers, lambda dp: [steps.augment(dp[0])])
        flow.seed(1)
        return [image.tobytes() for _ in range(2) for (image,) in flow]

    assert run(tf.MapData) == run(tf.MultiThreadMapData, 3) == run(tf.MultiProcessMapData, 2)
    assert len(set(run(tf.MapData))) == 24


def test_catch_exceptions_drops_what_cannot_be_augmented(capsys):
    source = tf.DataFromList([[PICTURE, 0], [PICTURE[:5], 1], [PICTURE, 2]], shuffle=False)
    assert [n for _, n in tf.AugmentImageComponent(source, imgaug.CenterCrop(9), catch_exceptions=True)] == [0, 2]
    assert "Cannot crop 9x9" in capsys.readouterr().out
    with pytest.raises(TypeError, match="Component 1 is not an HWC image"):
        list(tf.AugmentImageComponent(source, imgaug.CenterCrop(9), index=1))


def test_a_users_augmentor_is_set_up_and_follows_the_flows_seed():
    class Shift(imgaug.ImageAugmentor):
        def reset_state(self):
            self.most, self.rng = 1000, np.random.RandomState(0)

        def augment(self, img):
            return img + self.rng.randint(self.most)

    (flow := tf.AugmentImageComponent(tf.DataFromArrays(np.zeros((5, 1, 1))), Shift())).seed(1)
    first = np.ravel(list(flow))
    flow.seed(1)
    assert np.array_equal(first, np.ravel(list(flow))) and len({*first}) > 1


@pytest.mark.parametrize("image", [PICTURE.astype(np.float16), np.dstack([PICTURE, PICTURE])])
def test_colour_steps_on_what_opencv_does_not_take(image):
    result, mean = imgaug.Contrast((0.5, 0.5)).augment(image), image.mean((0, 1), np.float64)
    assert result.dtype == image.dtype and np.allclose(result, (image + mean) / 2, atol=0.6)


def test_wrong_numbers_are_refused_at_once():
    for make in (lambda: imgaug.Flip(horiz=True, prob=50), lambda: imgaug.BrightnessScale(0.4)):
        with pytest.raises(ValueError, match="must be"):
            make()
