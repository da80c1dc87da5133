"""Folders and files behind URLs, on a file system that has folders and on one that has only names."""

import http.server
import itertools
import os
import shutil
import threading
import types
from pathlib import Path

import fsspec
import pytest
import torch

import towerflow as tf
from tests.support import counted_files  # noqa: F401
from tests.support.kit import Line, assert_same_bits, line_data, on, run_script, start_script, sync, train, wait_until
from tests.support.pictures import write_folder
from towerflow import checkpoint, cli
from towerflow.estimator import Estimator, create_config
from towerflow.folders import files, lease, remote, stores, transfers
from towerflow.folders.mirror import Mirror
from towerflow.folders.stores import Store


@pytest.fixture(params=["memory", "counted"])
def url(request, tmp_path):
    return f"{request.param}://{tmp_path}/store/run"


def names(url):
    fs, path = fsspec.core.url_to_fs(url)
    return sorted(name for name in (name[len(path) + 1 :] for name in fs.find(path)) if name[0] != ".")


def weights(url):
    return [name for name in names(url) if ".pt" in name]


def wipe_the_disk():
    tf.logger.set_logger_dir(None)
    shutil.rmtree(os.environ["TOWERFLOW_CACHE"])


def resume(url, *callbacks, epochs, action=None, **fields):
    tf.logger.set_logger_dir(url, action)
    return train(tf.ModelSaver(2), *callbacks, max_epoch=epochs, **{"kind": tf.AutoResumeTrainConfig, **fields})


def estimator(**config):
    return Estimator(create_config(extra_config=config), lambda _: torch.nn.Linear(3, 1), torch.nn.MSELoss())


def test_resuming_downloads_one_checkpoint_and_deletes_the_outdated(url, capsys):
    expected = train(max_epoch=4)
    resume(url, tf.MinSaver("loss"), epochs=3)
    wipe_the_disk()
    assert_same_bits(resume(url, tf.MinSaver("loss"), epochs=4), expected)
    assert capsys.readouterr().out.count("Downloaded") == 1
    assert weights(url) == ["min-loss.pt", "model-15.pt", "model-20.pt"]


@pytest.mark.parametrize("layout", ["{0}/log {0}/saved", "{0} {0}/saved", "{0}/log {0}", "local {0}"])
def test_a_checkpoint_dir_of_its_own(url, layout):
    log, saved = layout.format(url).split()
    for epochs in (1, 2):
        tf.logger.set_logger_dir(log)
        savers = tf.ModelSaver(1, checkpoint_dir=saved), tf.MinSaver("loss", checkpoint_dir=f"{url}-best")
        trainer = train(*savers, max_epoch=epochs, kind=tf.AutoResumeTrainConfig)
        wipe_the_disk()
    assert (
        trainer.starting_epoch == 2 and weights(saved) == ["model-10.pt"] and weights(f"{url}-best") == ["min-loss.pt"]
    )


def test_a_new_run_keeps_an_earlier_ones_checkpoints(url):
    first = resume(url, epochs=1)
    wipe_the_disk()
    resume(url, epochs=1, kind=tf.TrainConfig, seed=8)
    _, earlier = weights(url)
    assert_same_bits(dict(tf.read_weights(f"{url}/{earlier}")), first.model)


@pytest.mark.parametrize("action", ["d", "b", "n"])
def test_the_actions(url, action):
    resume(url, epochs=3)
    wipe_the_disk()
    if action == "d":
        with pytest.raises(ValueError, match="Nothing was deleted"):
            resume(url, epochs=1, action="d", kind=tf.TrainConfig, session_init=tf.SmartInit(f"{url}/model-15"))
    assert resume(url, epochs=1, action=action, kind=tf.TrainConfig).global_step == 5
    found = [("stamped" if name[3] == "." else "run", name.rpartition("/")[2]) for name in weights(url[:-4])]
    old, new = {"d": (None, "run"), "b": ("stamped", "run"), "n": ("run", "stamped")}[action]
    assert {*found} == {(new, "model-5.pt"), *((old, f"model-{step}.pt") for step in (10, 15) if old)}


def test_deleting_reaches_the_store_although_an_upload_comes_in_between(url, monkeypatch):
    def discard_and_upload(path, discard=remote.discard):
        discard(path), remote.upload_soon(path)
        wait_until(lambda: not remote.mirror_of(path).has_unsent())

    resume(url, epochs=3)
    tf.logger.set_logger_dir(url, "d")
    monkeypatch.setattr(remote, "discard", discard_and_upload)
    train()
    assert weights(url) == []


def test_emptying_the_local_copy_never_empties_the_store(url):
    def empty(self):
        if self.global_step == 12:
            wait_until(lambda: weights(url) == ["model-10.pt", "model-5.pt"])
            files.remove(Path(tf.logger.get_logger_dir()))  # rmtree would trip over the uploader's temporary files

    tf.logger.set_logger_dir(url)
    trainer = train(tf.ModelSaver(None), on(trigger_step=empty), max_epoch=3)
    assert {"model-5.pt", "model-10.pt", "model-15.pt"} <= {*weights(url)}
    assert_same_bits(dict(tf.read_weights(url)), trainer.model)


def test_the_local_copy_may_be_emptied_while_its_manifest_is_written(url, monkeypatch):
    def replace(source, target, replace=os.replace):
        if Path(target).name == ".mirror.json" and "checkpoint" in names(url) and not emptied:
            emptied.append(files.remove(Path(target).parent))
        replace(source, target)

    emptied, wait = [], on(before_epoch=lambda self: wait_until(lambda: emptied or self.global_step != 10))
    monkeypatch.setattr(os, "replace", replace)
    trainer = resume(url, wait, epochs=3)
    assert_same_bits(dict(tf.read_weights(url)), trainer.model)


def test_a_store_that_was_emptied_starts_anew_and_one_that_another_machine_moved_on_wins(url, monkeypatch, capsys):
    resume(url, epochs=1)
    Path(own := tf.logger.get_logger_dir(), "checkpoint").write_text("model-5.pt # never uploaded")
    with monkeypatch.context() as patch:
        patch.setenv("TOWERFLOW_CACHE", "another-disk")
        resume(url, epochs=2)
    assert resume(url, epochs=3).starting_epoch == 3 and tf.logger.get_logger_dir() == own
    assert "never uploaded are in" in capsys.readouterr().out
    fs, path = fsspec.core.url_to_fs(url)
    fs.rm(path, recursive=True)
    assert resume(url, epochs=1).starting_epoch == 1 and weights(url) == ["model-5.pt"]


def test_wherever_an_upload_stops_the_pointer_names_a_whole_checkpoint(url):
    """The states are those of a sharded run: a save, the same step again, the next, and that one as a file."""

    def save(folder, name, shares):
        files.remove(folder / name)
        for file in (
            [*(f"{name}/share-0-{share}.safetensors" for share in shares), f"{name}/index.pt"] if shares else [name]
        ):
            (folder / file).parent.mkdir(parents=True, exist_ok=True)
            (folder / file).write_text(shares)
        files.remove(folder / "checkpoint"), (folder / "checkpoint").write_text(name)

    for allowed in itertools.count(4):
        mirror, changes = Mirror(Store(f"{url}{allowed}"), Path(f"writer{allowed}").absolute()), itertools.count()

        def guard(changes=changes, allowed=allowed):
            if next(changes) >= allowed + 4 * ("counted" in url):
                raise tf.CheckpointError

        try:
            for name, shares in [("model-1.pt", "ab"), ("model-1.pt", "cd"), ("model-2.pt", "ef"), ("model-3.pt", "")]:
                save(mirror.folder, name, shares)
                for old in [old for old in mirror.folder.glob("model-*") if old.name != name]:
                    files.remove(old), mirror.discard(old)
                mirror.push(guard)
            break
        except tf.CheckpointError:
            (reader := Mirror(mirror.store, Path(f"reader{allowed}").absolute())).pull()
            (
                remote.register(reader),
                remote.download(newest := reader.folder / (reader.folder / "checkpoint").read_text()),
            )
            shares = (newest / "index.pt").read_text() if newest.is_dir() else ""
            assert all((newest / f"share-0-{share}.safetensors").read_text() == shares for share in shares)
            assert newest.exists() and all((folder / "index.pt").exists() for folder in reader.folder.glob("*/"))
    assert allowed > 20 and names(f"{url}{allowed}") == ["checkpoint", "model-3.pt"]


def test_hyper_txt_is_read_from_the_store(url, monkeypatch):
    def edit(self):
        with fsspec.open(f"{url}/hyper.txt", "w") as file:
            file.write("learning_rate: 0.003")
        wait_until(Path(tf.logger.get_logger_dir(), "hyper.txt").exists)

    monkeypatch.setattr(lease, "RENEW_SECONDS", 0.05)
    trainer = resume(url, on(after_epoch=edit), tf.HumanHyperParamSetter("learning_rate"), epochs=2)
    assert trainer.monitors.get_latest("learning_rate") == pytest.approx(0.003)


def test_the_estimator_and_packing(url):
    estimator().save(f"{url}/a.pt")
    (other := estimator(init=f"{url}/a.pt")).load(f"{url}/a.pt")
    assert_same_bits(other.get_model(), dict(tf.read_weights(f"{url}/a.pt")))
    write_folder(Path("images"))
    fs, path = fsspec.core.url_to_fs(url)
    fs.put("images", f"{path}/images", recursive=True)
    assert cli.main(["pack", f"{url}/images", f"{url}/a.lmdb", "--processes", "0"]) == 0
    fs.get_file(f"{path}/a.lmdb", "a.lmdb")
    assert len(tf.dataset.ImagePack("a.lmdb")) == 6


def test_a_signed_address_works_and_its_secrets_reach_no_log(logdir, capsys):
    checkpoint.write(checkpoint.of_weights(0, (model := Line()).state_dict()), Path("w.pt"))
    Path("a.jsonl").write_text('{"a": 1}\n{"a": 2}\n{')
    handler = type("Quiet", (http.server.SimpleHTTPRequestHandler,), {"log_message": lambda *_: None})
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        address = f"http://me:hunter2@127.0.0.1:{server.server_port}/{{}}?Signature=hunter2"
        trainer = train(session_init=tf.SmartInit(address.format("w.pt")), steps_per_epoch=0, trainer=sync(1))
        assert list(tf.dataset.JsonLines(address.format("a.jsonl"), False, on_error="skip")) == [{"a": 1}, {"a": 2}]
        assert cli.main(["inspect", address.format("absent.pt")]) == 1 and cli.main(["report", str(logdir)]) == 0
        server.shutdown()
    assert_same_bits(trainer.model, model)
    texts = [*capsys.readouterr(), *(path.read_text(errors="replace") for path in logdir.iterdir())]
    assert "***@127.0.0.1" in texts[0] and not any("hunter2" in text for text in texts)


@pytest.mark.parametrize(
    ("text", "shown"),
    [
        ("at s3://KEY:se/cr+et@bucket/x.", "at s3://***@bucket/x."),
        ("'https://token@host/a?sig=1&b=2' failed", "'https://***@host/a?***' failed"),
        ("abfs://container@account/x hf://datasets/a/b@main http://host:80/a@b s3://b/part-?.tar", None),
    ],
)
def test_what_is_hidden_of_a_url(text, shown):
    assert files.redact(text) == (shown or text)


LOCAL_ONLY = {
    "MinSaver's file": lambda url: tf.MinSaver("loss", filename=url),
    "TFEventWriter": tf.TFEventWriter,
    "hyper.txt": lambda url: tf.HumanHyperParamSetter("learning_rate", url),
    "Estimator's model": lambda url: estimator(model=url).fit(line_data()),
    "made absolute": lambda url: tf.logger.set_logger_dir(Path(url).absolute()),
}


@pytest.mark.parametrize("kind", [str, Path])
@pytest.mark.parametrize("use", LOCAL_ONLY)
def test_where_only_a_path_works_a_url_is_refused(use, kind):
    with pytest.raises(ValueError, match=r"s3:/+bucket/run is a URL.*Mount"):
        LOCAL_ONLY[use](kind("s3://bucket/run"))
    assert os.listdir() == []


def test_what_counts_as_a_url():
    assert all(map(files.is_url, ("S3://b/x", "simplecache::s3://b/x", "oci://b@n/x", Path("gs://b/x"))))
    assert files.local_path("file:///x") == files.local_path(Path("file:///x")) == Path("/x")
    os.mkdir("s3:")
    for name in ("train_log/script:name", "script:name/x", "C:/runs", "12:30/run", "./s3:/made/earlier"):
        assert files.local_path(name) == Path.cwd() / name
    with pytest.raises(ValueError, match=r"nonsense://x cannot be opened"):
        tf.logger.set_logger_dir("nonsense://x")


def test_a_backup_has_what_the_script_wrote_after_the_launch(url):
    for seed in (1, 2):
        resume(url, epochs=1, action="b")
        Path(tf.logger.get_logger_dir(), f"result-{seed}.txt").touch()
    assert [name[:4] + name[-12:] for name in names(url[:-4]) if "result" in name] == ["run.result-1.txt"]


def test_without_a_pointer_the_last_saved_is_loaded_and_not_the_furthest(url, capsys):
    resume(url, epochs=4)
    later = resume(url, epochs=1, kind=tf.TrainConfig, seed=8)
    wipe_the_disk()
    assert_same_bits(dict(tf.read_weights(url)), later.model)
    assert "is newer" not in capsys.readouterr().out
    fs, path = fsspec.core.url_to_fs(url)
    fs.rm(f"{path}/checkpoint")
    assert_same_bits(dict(tf.read_weights(url)), later.model)


def test_starting_weights_from_a_run_that_has_saved_again(url):
    resume(url, epochs=1)
    init, trainer = tf.SmartInit(url), resume(url, epochs=4)
    init.init(model := Line())
    assert_same_bits(model, trainer.model)


def test_a_store_that_is_emptied_during_the_run_is_filled_again(url, capsys):
    def empty(self):
        if self.global_step == 7:
            wait_until(lambda: "checkpoint" in names(url))
            fs.rm(path, recursive=True)

    fs, path = fsspec.core.url_to_fs(url)
    resume(url, on(trigger_step=empty), epochs=2)
    assert weights(url) == ["model-10.pt", "model-5.pt"] and "was emptied" in capsys.readouterr().out


def test_a_store_that_has_lost_its_backend_takes_nothing_from_the_local_copy(url, monkeypatch):
    def missing(*arguments, **keywords):
        raise FileNotFoundError

    resume(url, epochs=1)
    with monkeypatch.context() as patch, pytest.raises(FileNotFoundError):
        for method in ("find", "info", "cat_file", "pipe_file"):
            patch.setattr(type(fsspec.core.url_to_fs(url)[0]), method, missing)
        tf.logger.set_logger_dir(url)
    assert checkpoint.read(Path(tf.logger.get_logger_dir(), "model-5.pt"))["global_step"] == 5


def test_a_long_request_that_fails_is_still_tried_again(monkeypatch):
    def request():
        clock.append(clock[-1] + 10_000)
        return 1 / (len(clock) - 2)

    clock = [1.0]
    monkeypatch.setattr(stores, "time", types.SimpleNamespace(monotonic=lambda: clock[-1], sleep=int))
    assert Store("memory://x").call(request) == 1
    assert "hunter2" not in Store("memory://me:hunter2@x").describe(ValueError('bad name "me:hunter2@x"'))


@pytest.mark.slow
@pytest.mark.parametrize("is_away", [False, True])
def test_what_a_script_writes_last_arrives_or_it_fails(is_away):
    script = f"""
        import os, towerflow as tf
        from tests.support import counted_files, kit

        tf.logger.set_logger_dir(f"counted://{{os.getcwd()}}/store")
        try:
            kit.train(kit.crash_at(2))
        except kit.Crash:
            os.mkdir(hidden := tf.logger.get_logger_dir() + "/.hydra")
            open(hidden + "/result", "w").close()
        if {is_away}:
            counted_files.Counted.put_file = None
    """
    process = start_script(script, env={**os.environ, "TOWERFLOW_STORE_TIMEOUT": "0"})
    output = process.communicate()[0]
    assert process.returncode == is_away != Path("store/.hydra/result").exists(), output


def content(url):
    with fsspec.open(url) as file:
        return file.read()


def local(name):
    return Path(tf.logger.get_logger_dir(), name)


def test_a_relative_link_to_a_checkpoint_holds_nothing_up(url):
    link = on(trigger_epoch=lambda self: self.epoch_num == 2 and local("best.pt").symlink_to("model-10.pt"))
    trainer = resume(url, link, epochs=3)
    assert_same_bits(dict(tf.read_weights(url)), trainer.model)
    assert content(f"{url}/best.pt") == content(f"{url}/model-10.pt")


@pytest.mark.parametrize("name", ["last.pt", "last.ckpt"])
def test_a_file_that_is_being_rewritten_waits_but_an_open_log_does_not(url, name):
    mirror = Mirror(Store(url), Path("mirror").absolute())
    mirror.folder.mkdir()
    (mirror.folder / name).write_bytes(b"\0first")
    with open(mirror.folder / "a.csv", "wb", buffering=0) as log:
        mirror.push(is_last=False)
        with open(mirror.folder / name, "wb", buffering=0) as file:
            file.write(b"\0the second, "), log.write(b"a line")
            mirror.push(is_last=False)
            assert (content(f"{url}/{name}"), content(f"{url}/a.csv")) == (b"\0first", b"a line")
            file.write(b"whole")
    mirror.push(is_last=False)
    assert content(f"{url}/{name}") == b"\0the second, whole"


def test_a_users_own_checkpoints_and_copies_of_placeholders(url, capsys):
    resume(url, epochs=2)
    local("teacher").mkdir(), local("teacher/model-1.pt").write_bytes(b"own"), local("release.pt").write_bytes(b"old")
    tf.logger.upload()
    wipe_the_disk()
    tf.logger.set_logger_dir(url)
    assert local("teacher/model-1.pt").read_bytes() == b"own"
    for name in ("release.pt", "read.pt", "a.bak"):
        shutil.copy(local("model-5.pt"), local(name))
    assert_same_bits(dict(tf.read_weights(local("read.pt"))), dict(tf.read_weights(f"{url}/model-5.pt")))
    tf.logger.upload()
    assert len({content(f"{url}/{name}") for name in ("model-5.pt", "release.pt", "read.pt", "a.bak")}) == 1
    placeholder = local("model-5.pt")
    resume(f"{url}-other", epochs=1)
    shutil.copy(placeholder, local("model-5.pt"))
    tf.logger.upload()
    assert "model-5.pt is a copy of a checkpoint that was never downloaded" in capsys.readouterr().out


def test_a_backup_of_a_folder_within_the_mirror(url):
    for seed in (1, 2):
        tf.logger.set_logger_dir(url)
        trainer = resume(local("fold"), epochs=1, action="b", seed=seed)
        wipe_the_disk()
        assert trainer.starting_epoch == 1
    assert [checkpoint.read(transfers.fetched(f"{url}/{name}", True))["run"]["seed"] for name in weights(url)] == [1, 2]


@pytest.mark.parametrize("is_local", [False, True])
def test_deleting_spares_what_the_script_has_written_since(url, is_local):
    folder = str(Path("log").absolute()) if is_local else url
    for epochs, kept in ((2, "old"), (1, "new")):
        tf.logger.set_logger_dir(folder, "d")
        local("args.json").write_text(kept), local("samples").mkdir(exist_ok=True), local(f"samples/{kept}").touch()
        train(tf.ModelSaver(), max_epoch=epochs)
    assert [name for name in names(folder) if "samples" in name or ".pt" in name] == ["model-5.pt", "samples/new"]
    assert content(f"{folder}/args.json") == b"new"


def test_a_doubled_slash_is_one_and_a_question_mark_is_part_of_a_name():
    assert remote.folder_for("memory://sweep/run?lr=1") != remote.folder_for("memory://sweep/run?lr=2")
    resume("memory://slashes//run", epochs=1)
    assert weights("memory://slashes/run") == ["model-5.pt"]


@pytest.mark.slow
def test_files_that_are_written_after_two_ctrl_cs_or_at_exit_or_never_closed_arrive():
    script = """
        import atexit, os, towerflow as tf
        from tests.support import counted_files, kit

        def interrupt(self):
            raise KeyboardInterrupt

        tf.logger.set_logger_dir(f"counted://{os.getcwd()}/store")
        folder = tf.logger.get_logger_dir()
        atexit.register(lambda: open(folder + "/at-exit", "w").close())
        unclosed = open(folder + "/results.csv", "w")
        try:
            kit.train(kit.on(trigger_step=interrupt))
        except KeyboardInterrupt:
            unclosed.write("0.93")
    """
    run_script(script)
    assert Path("store/results.csv").read_text() == "0.93" and Path("store/at-exit").exists()
