import io
import struct
import zlib

import cv2
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image, ImageOps

import towerflow as tf
from tests.support.pictures import distance, encode, picture, write, write_folder
from towerflow import dataset, imgaug
from towerflow.dataflow.images import open_image, pixels_of

RGB = picture()
GREY = np.array(Image.fromarray(RGB).convert("L").convert("RGB"))
PALETTE = Image.fromarray(RGB).quantize(256)
DEEP = GREY[..., 0].astype(np.uint16) * 257
FILES = {
    "baseline": (encode(RGB, quality=95), RGB),
    "progressive": (encode(RGB, quality=95, progressive=True), RGB),
    "grey": (encode(GREY[..., 0], quality=95), GREY),
    "CMYK": (encode(Image.fromarray(RGB).convert("CMYK"), quality=95), RGB),
    "untransformed": (encode(RGB, quality=95, keep_rgb=True), RGB),
    "with a trailer": (encode(RGB, quality=95) + b"camera notes", RGB),
    "with spare bytes": (encode(RGB, quality=95).replace(b"\xff\xdb", b"\0\0\xff\xff\xdb", 1), RGB),
    "with broken EXIF": (encode(RGB, quality=95, exif=b"Exif\0\0nonsense"), RGB),
    "PNG": (encode(RGB, "PNG"), RGB),
    "alpha": (encode(np.dstack([RGB, GREY[..., 0]]), "PNG"), RGB),
    "grey alpha": (encode(GREY[..., :2], "PNG"), GREY),
    "palette": (encode(PALETTE, "PNG", transparency=bytes(range(256))), np.array(PALETTE.convert("RGB"))),
    "16-bit grey": (encode(DEEP, "PNG"), GREY),
    "16-bit TIFF": (encode(DEEP, "TIFF"), GREY),
    "16-bit PGM": (cv2.imencode(".pgm", DEEP)[1].tobytes(), GREY),
    "16-bit colour": (cv2.imencode(".png", RGB[..., ::-1].astype(np.uint16) * 257)[1].tobytes(), RGB),
    "WebP": (encode(RGB, "WEBP", lossless=True), RGB),
    "BMP": (encode(RGB, "BMP"), RGB),
    "GIF": (encode(PALETTE, "GIF"), np.array(PALETTE.convert("RGB"))),
}


def through(steps, **keywords):
    """The only image under the working folder: alone, and in a batch."""
    flow = tf.AugmentImageComponent(dataset.ImageFolder(".", **keywords), steps)
    ((alone, _),), (((batched,), _),) = flow, tf.BatchData(flow, 1)
    assert np.array_equal(alone, batched) and alone.dtype == np.uint8
    return alone


@pytest.mark.parametrize("kind", FILES)
def test_any_ordinary_file_gives_its_colours_in_three_channels(kind):
    content, expected = FILES[kind]
    write("a/misnamed.jpg", content)
    ((image, _),) = dataset.ImageFolder(".")
    assert distance(image, expected) < 2 and image.dtype == np.uint8 and image.flags.writeable
    assert np.array_equal(pixels_of(open_image(content, bgr=True)), image[..., ::-1])
    assert distance(through([imgaug.ResizeShortestEdge(20)]), cv2.resize(expected, (28, 20))) < 3


@pytest.mark.parametrize("orientation", range(1, 9))
@pytest.mark.parametrize("kind", ["JPEG", "CMYK", "PNG", "WEBP", "TIFF"])
def test_every_decoder_and_shortcut_turns_a_picture_upright(orientation, kind):
    exif = Image.Exif()
    exif[0x0112] = orientation
    stored = Image.fromarray(picture(96, 128)).convert("CMYK" if kind == "CMYK" else "RGB")
    write("a/1.jpg", encode(stored, "JPEG" if kind == "CMYK" else kind, exif=exif, quality=98))
    stored.getexif()[0x0112] = orientation
    expected = np.array(ImageOps.exif_transpose(stored).convert("RGB"))
    top, left = ((side - 30) // 2 for side in expected.shape[:2])
    assert distance(through([]), expected) < 2
    assert distance(through([imgaug.CenterCrop(30)]), expected[top : top + 30, left : left + 30]) < 2
    assert distance(through([imgaug.ResizeShortestEdge(24)]), cv2.resize(expected, None, fx=0.25, fy=0.25)) < 3


@settings(max_examples=150, deadline=None, derandomize=True, database=None)
@given(
    rows=st.lists(st.integers(0, 90), min_size=3, max_size=3, unique=True).map(sorted),
    columns=st.lists(st.integers(0, 90), min_size=3, max_size=3, unique=True).map(sorted),
    options=st.fixed_dictionaries(
        {"subsampling": st.integers(0, 2), "progressive": st.booleans(), "restart_marker_blocks": st.integers(0, 3)}
    ),
)
def test_stopping_below_a_crop_changes_no_pixel(rows, columns, options):
    content = encode(np.random.default_rng(0).integers(256, size=(rows[2], columns[2], 3), dtype=np.uint8), **options)
    box = slice(*rows[:2]), slice(*columns[:2])
    assert np.array_equal(open_image(content)[box].decode(), np.array(Image.open(io.BytesIO(content)))[box])


@pytest.mark.parametrize("size", [300, 40, 12])
def test_decoding_at_a_smaller_scale_keeps_the_crop_and_the_draws(size):
    folder = dataset.ImageFolder(write_folder("data", each=20, height=330, width=410), shuffle=False)
    steps = [imgaug.GoogleNetRandomCropAndResize(target_shape=size), imgaug.Flip(horiz=True), imgaug.Flip(vert=True)]
    sources = folder, tf.DataFromList(list(folder), shuffle=False)
    flows = [tf.BatchData(tf.AugmentImageComponent(source, steps), 40) for source in sources]
    [((fused, labels),), ((plain, same_labels),)] = [flow.seed(1) or list(flow) for flow in flows]
    assert max(map(distance, fused, plain)) <= (0 if size == 300 else 3) and np.array_equal(labels, same_labels)
    assert labels.dtype == np.int32 and distance(fused, fused[::-1]) > 20


@pytest.mark.slow
def test_pixels_do_not_depend_on_how_the_flow_is_read():
    steps = [imgaug.GoogleNetRandomCropAndResize(target_shape=8), imgaug.Flip(horiz=True)]

    def read(below=lambda flow: flow, above=lambda flow: flow, **keywords):
        flow = above(tf.AugmentImageComponent(below(dataset.ImageFolder("data", **keywords)), steps))
        flow.seed(1)
        return b"".join(image.tobytes() for _ in range(2) for image, _ in flow)

    write_folder("data", each=10)
    assert read() == read(below=tf.QueueInput) == read(below=tf.PrintData) == read(on_error="skip")
    assert read() == read(above=lambda flow: tf.MultiProcessRunner(tf.BatchData(flow, 18, True), 2, 2))
    assert read() == read(above=lambda flow: tf.MultiThreadRunner(lambda: tf.BatchData(flow, 4), 2, 2))


@pytest.mark.parametrize("kind", ["baseline", "progressive", "CMYK", "PNG", "WebP", "BMP"])
def test_a_file_cut_anywhere_is_named_even_if_the_crop_lies_above_the_cut(kind):
    content = FILES[kind][0]
    for kept in (0, 1, 3, 25, 170, len(content) // 2, len(content) * 9 // 10):
        write("a/cut.jpg", content[:kept])
        with pytest.raises(ValueError, match=r"a/cut\.jpg is empty, cut short .*on_error"):
            list(tf.BatchData(tf.AugmentImageComponent(dataset.ImageFolder("."), imgaug.CenterCrop(2)), 1))


def test_damage_that_only_decoding_finds_is_named_or_skipped():
    content = bytearray(FILES["baseline"][0])
    table = content.index(b"\xff\xc4") + 5
    content[table : table + 16] = b"\xff" * 16
    write("a/bad.jpg", content)

    def read(**keywords):
        images = dataset.ImageFolder(".", **keywords)
        return list(tf.BatchData(tf.AugmentImageComponent(images, imgaug.ResizeShortestEdge(9)), 1))

    with pytest.raises(ValueError, match=r"a/bad\.jpg is empty, cut short"):
        read()
    assert read(on_error="skip") == []


def test_a_huge_image_is_refused_from_its_header():
    jpeg, png = bytearray(FILES["baseline"][0]), bytearray(FILES["PNG"][0])
    struct.pack_into(">HH", jpeg, jpeg.index(b"\xff\xc0") + 5, 60000, 60000)
    struct.pack_into(">II", png, 16, 60000, 60000)
    struct.pack_into(">I", png, 29, zlib.crc32(png[12:29]))
    for content in (jpeg, png):
        write("a/huge.jpg", content)
        with pytest.raises(ValueError, match=r"huge\.jpg has .*pixels.*max_pixels"):
            through([])
    for kind in ("baseline", "PNG"):
        write("a/huge.jpg", FILES[kind][0])
        assert through([], max_pixels=40 * 56).shape == RGB.shape
        with pytest.raises(ValueError, match="56x40 pixels, over the limit of 2,239"):
            through([], max_pixels=40 * 56 - 1)


def test_a_batch_of_other_shapes_and_a_crop_too_large_are_explained():
    write("a/1.jpg"), write("a/2.jpg", encode(picture(20, 20)))
    images = dataset.ImageFolder(".", shuffle=False)
    with pytest.raises(ValueError, match=r"Component 0 .* \(10, 14, 3\), \(10, 10, 3\)"):
        list(tf.BatchData(tf.AugmentImageComponent(images, imgaug.ResizeShortestEdge(10)), 2))
    with pytest.raises(ValueError, match=r"2\.jpg: Cannot crop 30x30"):
        list(tf.BatchData(tf.AugmentImageComponent(images, imgaug.CenterCrop(30)), 2))


@pytest.mark.parametrize("dtype", [np.int32, np.float32])
def test_pixels_of_unknown_range_are_refused(dtype):
    write("a/1.tif", encode(GREY[..., 0].astype(dtype), "TIFF"))
    with pytest.raises(ValueError, match="32-bit pixels"):
        through([])
