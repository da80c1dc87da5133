import contextlib
import os

import pytest
import torch

import towerflow as tf
from tests.support.kit import Crash, Fetch, crash_at, sync, train
from tests.support.pictures import encode, picture, write, write_folder
from towerflow import dataset, imgaug


def labels_of(flow):
    return [label for _, label in flow]


def classifier():
    def loss(net, image, label):
        return torch.nn.functional.cross_entropy(net(image.float().mean((1, 2)) / 255), label)

    return tf.ModelDesc.wrap(torch.nn.Linear(3, 3), loss, lambda parameters: torch.optim.SGD(parameters, 0.1))


def test_names_links_and_stray_files(tmp_path, capsys):
    for name in ("zebra/a.JPG", "zebra/no suffix", "蚁/deep/ü b.JpEg", os.fsdecode(b"zebra/latin\xe9.png")):
        write(f"data/{name}")
    for name in ("蚁/._b.jpg", ".hidden/c.jpg", "@eaDir/d.jpg", "__MACOSX/zebra/e.jpg", "cover.jpg"):
        write(f"data/{name}")
    for name in (".DS_Store", "蚁/Thumbs.db", "蚁/desktop.ini", "蚁/notes", "synsets.txt"):
        write(f"data/{name}", b"x")
    os.symlink(write_folder(tmp_path / "elsewhere", "m", 2) / "m", "data/linked")
    os.symlink("../linked/0.jpg", "data/zebra/link.jpg")
    os.symlink("..", "data/zebra/up"), os.symlink("..", "data/蚁/deep/up"), os.symlink("self", "data/蚁/self")
    flow = dataset.ImageFolder("data", shuffle=False)
    assert flow.classes == ["linked", "zebra", "蚁"] and labels_of(flow) == [0, 0, 1, 1, 1, 1, 2]
    assert "left out: cover.jpg" in capsys.readouterr().out


def test_links_to_nothing_are_named():
    os.symlink("gone.jpg", write_folder("data") / "a/link.jpg")
    with pytest.raises(ValueError, match=r"link\.jpg cannot be read"):
        list(dataset.ImageFolder("data"))
    os.symlink("unmounted", "data/aa")
    with pytest.raises(FileNotFoundError, match="aa is a link to nothing"):
        dataset.ImageFolder("data")


def test_given_classes_fix_the_labels():
    write("b/1.png")
    assert labels_of(dataset.ImageFolder(".", classes=["c", "a", "b"])) == [2]
    with pytest.raises(ValueError, match="not among the 1 classes: b"):
        dataset.ImageFolder(".", classes=["a"])
    with pytest.raises(ValueError, match="'b' twice"):
        dataset.ImageFolder(".", classes=["b", "b"])
    with pytest.raises(ValueError, match="No images"):
        dataset.ImageFolder("b")


def test_validation_with_other_classes_never_shifts_labels_silently(capsys):
    def launch(validation):
        runner = tf.InferenceRunner(tf.BatchData(validation, 2), tf.ScalarStats("loss"))
        train(runner, model=classifier(), dataflow=tf.BatchData(dataset.ImageFolder("train"), 3))

    write_folder("train", "abc"), write_folder("val", "ac", 1), write_folder("other", "ac", 1)
    assert labels_of(dataset.ImageFolder("val", shuffle=False)) == [0, 2]
    launch(dataset.ImageFolder("val"))
    launch(dataset.ImageFolder("other", classes=list("abc")))
    with pytest.raises(ValueError, match=r"'c' has label 2 in the first and 1 in the second.*classes="):
        launch(dataset.ImageFolder("other"))
    assert "WARNING" not in capsys.readouterr().out
    both = tf.ConcatData([dataset.ImageFolder("train"), dataset.ImageFolder("other")])
    train(model=classifier(), dataflow=tf.BatchData(both, 3))
    assert "Two datasets of the flow have different classes" in capsys.readouterr().out
    dataset.ImageFolder(write_folder("test", "abd", 1))
    assert "lacks, so their labels differ: d" in capsys.readouterr().out


@pytest.fixture
def twenty_with_two_bad():
    for number in range(20):
        content = encode(picture(seed=number))
        write(f"data/{number:02}/1.jpg", content[: {7: len(content) * 3 // 4, 12: 0}.get(number)])


def cropped(images):
    return tf.AugmentImageComponent(images, imgaug.GoogleNetRandomCropAndResize(target_shape=8))


@pytest.mark.usefixtures("twenty_with_two_bad")
def test_a_cut_image_is_named_from_a_data_process():
    flow = tf.MultiProcessRunner(tf.BatchData(cropped(dataset.ImageFolder("data", shuffle=False)), 4), 2, 2)
    with pytest.raises(RuntimeError, match=r"07/1\.jpg is empty, cut short"):
        list(flow)


@pytest.mark.usefixtures("twenty_with_two_bad")
@pytest.mark.parametrize(
    "read",
    [
        lambda flow: tf.BatchData(flow, 6),
        lambda flow: tf.BatchData(tf.MultiProcessRunner(flow, 4, 2), 6),
        lambda flow: tf.MultiProcessRunner(tf.BatchData(flow, 6), 4, 2),
        lambda flow: tf.BatchData(tf.MultiThreadRunner(lambda: flow, 4, 2), 6),
        lambda flow: tf.BatchData(tf.MultiProcessMapData(flow, 2, list), 6),
    ],
    ids=["plain", "processes below the batch", "processes above it", "threads", "a parallel map"],
)
def test_skipped_images_are_counted_and_change_nothing_else(read, capsys):
    images = dataset.ImageFolder("data", on_error="skip")
    (flow := read(cropped(images))).seed(1)
    batches = list(flow)
    assert sorted(label for _, labels in batches for label in labels) == sorted({*range(20)} - {7, 12})
    assert sorted(images.skipped) == [os.path.abspath(f"data/{name}/1.jpg") for name in ("07", "12")]
    flow.seed(2)  # ends the processes, and with them their log
    output = capsys.readouterr().out
    assert "Skipped 2 of 20 images" in output and "07/1.jpg is empty, cut short" in output
    assert "one process reads it" not in output
    (plain := cropped(dataset.ImageFolder("data", on_error="skip"))).seed(1)
    assert b"".join(batch.tobytes() for batch, _ in batches) == b"".join(image.tobytes() for image, _ in plain)


@pytest.mark.slow
def test_a_run_that_skips_images_resumes_exactly(logdir):
    def launch(*callbacks, **keywords):
        flow = tf.MultiProcessRunner(tf.BatchData(cropped(dataset.ImageFolder("data", on_error="skip")), 2), 2, 2)
        fetch = Fetch("image")
        with contextlib.suppress(Crash):
            train(fetch, *callbacks, model=classifier(), dataflow=flow, trainer=sync(1), max_epoch=2, **keywords)
        return [image.tobytes() for (image,) in fetch.seen]

    write(write_folder("data", "abc") / "b/cut.jpg", b"")
    saver = tf.PeriodicTrigger(tf.ModelSaver(), every_k_steps=1)
    before = launch(saver, crash_at(3), kind=tf.AutoResumeTrainConfig)
    assert len(before) == 3 and before + launch(saver, kind=tf.AutoResumeTrainConfig) == launch()
