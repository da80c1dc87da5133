"""Whole images are read as other decoders read them. Damaged and absurd ones are refused."""

import io
import os
import re
import struct
import zlib

import cv2
import numpy as np
import pytest
from PIL import Image

import towerflow as tf
from tests.support.pictures import distance, encode, picture, write
from towerflow import dataset, imgaug
from towerflow.dataflow.images import BadImage, open_image, pixels_of

NOISE = np.random.default_rng(0).integers(256, size=(40, 56, 3), dtype=np.uint8)
END = b"\xff\xd9"
JPEGS = {
    "baseline": encode(NOISE),
    "progressive": encode(NOISE, progressive=True),
    "restarts": encode(NOISE, restart_marker_blocks=2),
    "grey": encode(NOISE[..., 0]),
    "CMYK": encode(Image.fromarray(NOISE).convert("CMYK")),
    "MPO": encode(NOISE, "MPO", save_all=True, append_images=[Image.fromarray(picture())]),
    **{
        name: cv2.imencode(".jpg", NOISE, [cv2.IMWRITE_JPEG_SAMPLING_FACTOR, factors])[1].tobytes()
        for name, factors in (("4:1:1", 0x411111), ("4:4:0", 0x121111))
    },
}
HARMLESS = {
    "nothing": lambda content: content,
    "a trailer": lambda content: content + b"\0\xff\xd8 a video",
    "spare bytes before the end": lambda content: content[:-2] + b"spare bytes, a score" + END,
    "fill bytes": lambda content: content[:2] + b"\xff" * 1000 + content[2:],
    "spare bytes in the header": lambda content: content.replace(b"\xff\xdb", b"??\xff\xdb", 1),
    "a later JFIF": lambda content: content.replace(b"JFIF\0\1", b"JFIF\0\3"),
    "spare bytes before a restart": lambda content: content.replace(b"\xff\xd0", b"?" * 20 + b"\xff\xd0", 1),
    "spare bytes before each scan": lambda content: content.replace(b"\xff\xda", b"??\xff\xda"),
    "zeros in the scan's header": lambda content: content.replace(b"\x11\0\x3f\0", b"\x11\0\0\0", 1),
    "an odd header and no end": lambda content: content.replace(b"\xff\xdb", b"??\xff\xdb", 1)[:-2],
    "no end": lambda content: content[:-2],
    "half an end": lambda content: content[:-1],
    "padding in place of the end": lambda content: content[:-2] + bytes(100),
}
PNG = encode(NOISE, "PNG")


def decode(content):
    return pixels_of(open_image(content))


def by_pillow(content):
    return np.array(Image.open(io.BytesIO(content)).convert("RGB"))


def chunk(kind, data):
    return struct.pack(">I", len(data)) + kind + data + struct.pack(">I", zlib.crc32(kind + data))


@pytest.mark.parametrize("kind", JPEGS)
def test_a_jpeg_that_has_all_its_pixels_is_read(kind):
    expected = by_pillow(JPEGS[kind])
    for name, change in HARMLESS.items():
        assert np.array_equal(decode(change(JPEGS[kind])), expected), name
        assert np.array_equal(open_image(change(JPEGS[kind]))[3:12, 5:30].decode(), expected[3:12, 5:30]), name


@pytest.mark.parametrize("kind", [kind for kind in JPEGS if kind != "MPO"])
def test_a_cut_jpeg_is_refused_however_it_is_patched_up(kind):
    content = JPEGS[kind]
    scans = [found.start() for found in re.finditer(b"\xff\xda", content)]
    for kept in (*scans, *range(scans[0], len(content) - 4, 97), len(content) - 4):
        for padding in (b"", bytes(5000)):
            with pytest.raises(BadImage, match="cut short"):
                decode(content[:kept] + padding)
    with pytest.raises(BadImage, match="Corrupt JPEG data"):
        decode(content[:-200] + END)
    for name, change in HARMLESS.items():
        for lost in (4, 20, 200) if name != "spare bytes before the end" else ():  # which would pass for data
            with pytest.raises(BadImage, match="cut short"):
                decode(change(content[:-lost] + END))


def test_spare_bytes_between_scans_hide_no_cut():
    before, marker, after = JPEGS["progressive"].rpartition(b"\xff\xda")
    content = before + b"??" + marker + after
    assert np.array_equal(decode(content), by_pillow(JPEGS["progressive"]))
    with pytest.raises(BadImage, match="lacks some of its data"):
        decode(content[:-100] + END)


@pytest.mark.parametrize("oddity", ["spare bytes in the header", "a later JFIF"])
def test_an_odd_header_hides_no_hole(oddity):
    content = JPEGS["restarts"]
    with pytest.raises(BadImage, match="instead of RST"):
        decode(HARMLESS[oddity](content[: content.index(b"\xff\xd1")] + content[content.index(b"\xff\xd2") :]))


@pytest.mark.parametrize(
    "content",
    [
        PNG + b"a trailer",
        PNG[:-12],
        PNG[:33] + chunk(b"tEXt", b"a\0b")[:-1] + b"?" + PNG[33:],
        PNG[:33] + chunk(b"zTXt", b"a\0\0" + zlib.compress(bytes(2**21))) + PNG[33:],
        PNG[:33] + chunk(b"iCCP", b"a\0\7b") + PNG[33:],
        encode(NOISE, "PNG", save_all=True, append_images=[Image.fromarray(picture())]),
        *(encode(NOISE, kind) for kind in ("TGA", "PCX", "QOI", "SGI", "DIB")),
    ],
    ids=["trailer", "no end", "bad text", "long text", "bad profile", "animated", "TGA", "PCX", "QOI", "SGI", "DIB"],
)
def test_other_whole_files_are_read(content):
    assert np.array_equal(decode(content), NOISE)


def tiff(data, bits, samples=1, photometric=1, orientation=1):
    """Of NOISE's size, with a plane for each of three samples."""
    planes = 3 if samples == 3 else 1
    size = len(data) // planes
    strips = struct.pack("<6I", *(200 + n * size for n in range(3)), *[size] * 3)
    offsets, sizes = (8, 20) if planes == 3 else (200, size)
    tags = {256: 56, 257: 40, 258: bits, 259: 1, 262: photometric, 273: offsets, 274: orientation, 277: samples}
    tags |= {278: 40, 279: sizes, 284: 2 if planes == 3 else 1}
    entries = (struct.pack("<HHII", tag, 4, planes if tag in (273, 279) else 1, value) for tag, value in tags.items())
    return (b"II*\0\x20\0\0\0" + strips + struct.pack("<H", len(tags)) + b"".join(entries)).ljust(200, b"\0") + data


@pytest.mark.parametrize("orientation", [1, 6])
@pytest.mark.parametrize("kind", ["12 bits", "planes", "grey and alpha", "white as 0"])
def test_a_deep_tiff_keeps_its_shades(kind, orientation):
    deep, grey = NOISE.astype("<u2") * 257, NOISE[..., [0, 0, 0]]
    twelve = np.packbits(np.unpackbits(NOISE[..., [0, 0]], axis=2)[..., :12])
    data, layout, expected = {
        "12 bits": (twelve, (12,), grey),
        "planes": (deep.transpose(2, 0, 1), (16, 3, 2), NOISE),
        "grey and alpha": (deep[..., :2], (16, 2), grey),
        "white as 0": (deep[..., 0], (16, 1, 0), 255 - grey),
    }[kind]
    content = tiff(data.tobytes(), *layout, orientation=orientation)
    assert distance(decode(content), np.rot90(expected, -1 if orientation == 6 else 0)) < 1
    with pytest.raises(BadImage, match="cut short"):
        decode(content[:-100])


def test_no_changed_bit_of_a_png_changes_a_pixel():
    refused = 0
    for at in (*range(8, len(PNG), 151), *range(len(PNG) - 40, len(PNG))):
        try:
            assert np.array_equal(decode(PNG[:at] + bytes([PNG[at] ^ 4]) + PNG[at + 1 :]), NOISE)
        except BadImage:
            refused += 1
    assert refused > 50


@pytest.mark.parametrize("kind", ["PNG", "JPEG"])
@pytest.mark.parametrize("shape", [(5000, 1), (2, 5000)])
def test_a_strip_is_a_bad_file_for_a_step_that_would_blow_it_up(kind, shape):
    def read(steps, on_error="raise", **keywords):
        images = dataset.ImageFolder(".", shuffle=False, on_error=on_error)
        return [batch.shape for batch, _ in tf.BatchData(tf.AugmentImageComponent(images, steps, **keywords), 1)]

    write("a/strip.jpg", encode(picture(*shape), kind)), write("a/usual.jpg")
    steps = [imgaug.ResizeShortestEdge(256), imgaug.CenterCrop(224)]
    with pytest.raises(ValueError, match=rf"strip\.jpg has {shape[1]}x{shape[0]} pixels, too thin.*on_error"):
        read(steps)
    assert read(steps, "skip") == read(steps, catch_exceptions=True) == [(1, 224, 224, 3)]
    with pytest.raises(ValueError, match=r"^The image has .* too thin"):
        steps[0].augment(picture(*shape))


def test_the_random_crop_of_a_strip_is_its_middle():
    strip = picture(2, 60000)
    result = imgaug.GoogleNetRandomCropAndResize().augment(strip)
    assert distance(result, cv2.resize(strip[:, 29999:30001], (224, 224))) < 1
    assert imgaug.ResizeShortestEdge(32).augment(strip[:, :400]).shape == (32, 6400, 3)


def test_absurd_sizes_are_refused_before_any_work():
    makers = (
        imgaug.ResizeShortestEdge,
        imgaug.CenterPaste,
        lambda n: imgaug.GoogleNetRandomCropAndResize(target_shape=n),
    )
    for make in makers:
        with pytest.raises(ValueError, match="must be at most"):
            make(224_000)
    with pytest.raises(BadImage, match="a side may have"):
        decode(PNG[:8] + chunk(b"IHDR", struct.pack(">II", 1, 10**7) + PNG[24:29]) + PNG[33:])
    os.truncate(write("a/film.jpg"), 2**35)
    with pytest.raises(ValueError, match=r"film\.jpg has [\d,]+ bytes, too many"):
        list(dataset.ImageFolder("."))
