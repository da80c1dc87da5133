import html.parser
import json
import math
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import matplotlib.image
import numpy as np
import pytest

import towerflow as tf
from tests.support.kit import Crash, crash_at, line_flow, on, run_script, stats_in, train
from towerflow import logger
from towerflow.report import charts, write_report
from towerflow.report.runs import read_runs

ODD_NAME = r"""_</figcaption><script>alert(1)</script> $\bad{$ & "損失" #010100"""


class Page(html.parser.HTMLParser):
    def __init__(self, text):
        super().__init__()
        self.source, self.tags, self.rows, self.captions, self._open = text, set(), [], [], None
        self.feed(text)

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)
        if tag == "tr":
            self.rows.append([])
        if tag in ("td", "th", "figcaption"):
            self._open = self.captions if tag == "figcaption" else self.rows[-1]
            self._open.append("")

    def handle_endtag(self, tag):
        if tag in ("td", "th", "figcaption"):
            self._open[-1], self._open = self._open[-1].strip(), None

    def handle_data(self, data):
        if self._open:
            self._open[-1] += data


def report(*folders):
    return Page(write_report(folders).read_text("utf-8"))


def old_folder(name, steps=None, **curves):
    """As it was before there was a record of launches."""
    records = [dict(zip(curves, values, strict=True)) for values in zip(*curves.values(), strict=True)]
    for number, record in enumerate(records):
        record.update(epoch_num=number + 1, global_step=steps[number] if steps else 10 * (number + 1))
    os.makedirs(name)
    Path(name, "stats.json").write_text(json.dumps(records))
    return name


def drawn(page, run=0):
    """The points of the first line in that run's colour, in the picture's coordinates."""
    path = re.search(rf'<path d="([^"]*)"[^>]*stroke: var\(--run{run}\); stroke-width: 1.5', page.source)[1]
    return np.array(re.findall(r"[ML] ([\d.]+) ([\d.]+)", path), float)


def launch(folder, *more, **fields):
    logger.set_logger_dir(folder)
    validation = tf.InferenceRunner(line_flow(), tf.ScalarStats("loss"))
    callbacks = tf.ModelSaver(), validation, tf.MinSaver("validation_loss"), *more
    return train(*callbacks, kind=tf.AutoResumeTrainConfig, max_epoch=3, **fields)


def test_real_runs_are_compared():
    with pytest.raises(Crash):
        launch("a/log", crash_at(7))
    launch("a/log")
    launch("b/log", seed=8)
    page = report("a/log", "b/log")
    assert page.captions == [f"{name} restarts are dotted" for name in ("loss", "validation_loss", "learning_rate")]
    assert len(drawn(page, 0)) == len(drawn(page, 1)) == 3
    assert [row[:4] + row[5:] for row in page.rows[1:3]] == [
        ["a/log", "finished", "3 of 3", "15", "1"],
        ["b/log", "finished", "3 of 3", "15", "0"],
    ]
    best = min(stats_in("a/log"), key=lambda record: record["validation_loss"])
    kept = ["a/log", "min-validation_loss.pt", f"validation_loss = {best['validation_loss']:.5g}"]
    assert [*kept, str(best["global_step"])] in [row[:4] for row in page.rows]
    assert ["b/log", "model-15.pt", "resuming", "15"] in [row[:4] for row in page.rows]
    ends = [(row[2], row[3], row[6]) for row in page.rows if len(row) == 7][1:]
    assert ends == [("0", "7", "failed with Crash"), ("5", "15", "finished"), ("0", "15", "finished")]
    assert re.findall("<mark>(.*?)</mark>", page.source) == ["7", "8"]
    assert ["numpy", np.__version__, np.__version__] in page.rows
    assert page.source.count("Device 0 (cpu, towers 0 to 1)") == 2
    assert os.getcwd() not in page.source and "//" not in page.source


def test_a_running_job():
    pages = []
    launch("log", on(trigger_step=lambda self: self.global_step in (1, 7) and pages.append(report("log"))))
    assert all(page.rows[1][1].startswith("running or killed") for page in pages)
    assert "There are no stats yet" in pages[0].source and "No epoch has ended yet" in pages[0].source
    assert pages[1].rows[1][2] == "1 of 3" and pages[1].captions[0] == "loss"


def test_a_folder_with_only_stats():
    folder = old_folder("old", **{"GPUUtil/0": [90, 95, 99], "loss": [3, 2, 1]})
    Path("old/max-accuracy.pt").write_bytes(bytes(20_000))
    page = report(folder)
    assert page.rows[1][:4] == ["old", "not recorded", "3", "30"]
    assert ["old", "max-accuracy.pt", "the highest accuracy", "", "0.02 MB"] in page.rows
    assert page.source.index("GPUUtil/0") > page.source.index("<h2>GPU use")
    assert (np.diff(drawn(page), axis=0) > 0).all()  # to the right, and down


def test_a_curve_goes_on_where_a_run_counted_from_zero_again():
    across = np.diff(drawn(report(old_folder("log", steps=[10, 20, 10, 20], loss=[4, 1, 3, 2])))[:, 0])
    np.testing.assert_allclose(across, across[0], atol=0.1)


def test_odd_values():
    curves = {"loss": [1, None, math.inf, 2], "none": [None] * 4, "vast": [-1e308, 0, 1, 1e308], "fall": [1e6, 3, 2, 1]}
    page = report(old_folder("log", **curves))
    assert page.captions == ["loss", "none", "vast", "fall log scale"]
    assert "(2 not finite in all)" in page.source and "(4 not finite in all)" in page.source


def test_a_long_run_with_many_stats_makes_a_small_page_and_keeps_its_spike(monkeypatch):
    loss = np.random.default_rng(0).random(50_000)
    loss[31_234], loss[100:5000] = 10, math.nan
    monkeypatch.setattr("towerflow.report.page._MOST_CHARTS", 1)
    page = report(old_folder("log", loss=loss.tolist(), other=[0.25] * len(loss)))
    heights = drawn(page)[:, 1]
    assert len(page.source) < 25_000 and np.median(heights) - heights.min() > 100
    assert page.captions == ["loss"] and ["other", "0.25"] in page.rows
    assert len(charts.epoch_times({epoch: {"data": 1} for epoch in range(5000)}, ["data"])) < 20_000


def test_where_it_is_written(tmp_path):
    one, other = old_folder("one", loss=[1]), old_folder("other", loss=[2])
    paths = write_report([one]), write_report([one, Path(other)]), write_report([one], "named.html")
    assert paths == (tmp_path / "one/report.html", tmp_path / "report.html", Path("named.html"))
    assert all(path.is_file() for path in paths)


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        (([],), ValueError, "at least one"),
        (("runs/good",), TypeError, "must be a list"),
        ((["absent"],), FileNotFoundError, "no folder .*absent"),
        ((["runs"],), ValueError, "inside it: bad, good"),
        ((["runs/bad"],), ValueError, "stats.json is not a list of stats"),
        ((["runs/good", "runs/good/"],), ValueError, "listed twice"),
        ((["runs/good"], "runs"), IsADirectoryError, "Name a file"),
        ((["runs/good"], "absent/report.html"), FileNotFoundError, "no folder absent"),
    ],
)
def test_bad_input(arguments, error, message):
    old_folder("runs/good", loss=[1])
    old_folder("runs/bad", loss=["high"])
    with pytest.raises(error, match=message):
        write_report(*arguments)


def test_without_matplotlib(monkeypatch):
    monkeypatch.setitem(sys.modules, "matplotlib", None)
    with pytest.raises(ImportError, match="pip install matplotlib"):
        write_report([old_folder("log", loss=[1])])


@pytest.mark.slow
def test_it_needs_no_torch_and_ignores_the_users_matplotlibrc():
    old_folder("log", loss=[2, 1])
    Path("matplotlibrc").write_text("text.usetex: True\nlines.markeredgecolor: abcdef")
    run_script("from towerflow.report import write_report; write_report(['log']); assert 'torch' not in sys.modules")
    assert "#abcdef" not in Path("log/report.html").read_text()


@pytest.mark.slow
@pytest.mark.skipif(not shutil.which("chromium"), reason="needs chromium")
@pytest.mark.parametrize(
    ("scheme", "card", "line"), [(1, "ffffff", "1f6fd6"), (0, "1a1e26", "64a8ff")], ids=["light", "dark"]
)
def test_in_chromium_it_follows_the_scheme_and_names_stay_text(scheme, card, line, tmp_path):
    path = write_report([old_folder("<img src=x>&amp;", **{ODD_NAME: [3, 1, 2]})])
    command = [
        *("chromium", "--headless", "--disable-gpu", "--disable-quic", "--no-first-run", "--disable-sync"),
        *("--disable-background-networking", "--disable-component-update", f"--user-data-dir={tmp_path / 'profile'}"),
        *(["--no-sandbox"] if hasattr(os, "geteuid") and os.geteuid() == 0 else []),
        *(f"--blink-settings=preferredColorScheme={scheme}", "--window-size=500,700", "--screenshot=page.png"),
        *("--dump-dom", path.as_uri()),
    ]
    page = Page(subprocess.run(command, capture_output=True, encoding="utf-8", check=True, timeout=120).stdout)
    assert page.captions == [ODD_NAME] and page.rows[1][0] == "<img src=x>&amp;" and not page.tags & {"script", "img"}
    pixels = (255 * matplotlib.image.imread("page.png")[..., :3]).round()
    in_card, in_line = ((pixels == list(bytes.fromhex(colour))).all(-1) for colour in (card, line))
    assert in_card.mean() > 0.3 and in_line.any(1).sum() > 100  # more rows than the legends fill


def test_an_epochs_mean_is_no_point_of_the_step_curve(logdir):
    validation = tf.PeriodicTrigger(tf.InferenceRunner(line_flow(), tf.ScalarStats("loss")), 2, 1)
    trainer = train(tf.MergeAllSummaries(1), tf.GradientNormTracker(), validation, max_epoch=3, max_steps=13)
    (run,) = read_runs([logdir])
    for name in ("loss", "grad_norm"):
        history = dict(trainer.monitors.get_history(name))
        assert run.curves[name].steps == [1, 2, 3, 4, 6, 7, 8, 9, 11, 12]
        assert run.curves[f"{name} (epoch mean)"] == ([5, 10, 13], [history[step] for step in (5, 10, 13)])
    assert run.curves["learning_rate"].steps == list(range(1, 14)) and 5 in run.curves["validation_loss"].steps
    page = report(logdir)
    assert page.captions[:2] == ["loss", "loss (epoch mean)"] and "13 of 13" in page.rows[1]
    (logdir / "launches.jsonl").unlink()
    assert read_runs([logdir])[0].curves["loss"].steps == [1, 2, 3, 4, 6, 7, 8, 9, 11, 12]
