import re
import runpy
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from tests.support.kit import ROOT, assert_close, run_script, stats_in

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
TUTORIAL, COMING_FROM = ROOT / "docs/tutorial.md", ROOT / "docs/coming-from.md"


def examples(page):
    return re.findall(r"```python\n(.*?)```", page.read_text(), re.DOTALL)


@pytest.mark.slow
def test_the_readmes_example_learns():
    run_script(examples(PAGES[0])[0])
    assert stats_in("train_log/demo")[-1]["val-error"] < 0.1


@pytest.mark.fresh_workers
@pytest.mark.parametrize(
    "example",
    [
        pytest.param(text, id=f"{page.name}-{n}")
        for page in PAGES[1:]
        if page not in (TUTORIAL, COMING_FROM)
        for n, text in enumerate(examples(page))
    ],
)
def test_examples_hold(example):
    assert "assert " in example
    Path("example.py").write_text(example)
    runpy.run_path("example.py", run_name="__main__")


@pytest.mark.slow
@pytest.mark.fresh_workers
def test_the_tutorial_is_one_script_whose_resumed_run_has_the_same_bits():
    Path("tutorial.py").write_text("\n".join(examples(TUTORIAL)))
    left = runpy.run_path("tutorial.py", run_name="__main__")
    assert_close(left["resumed"].model, left["whole"].model, tolerance=0)


@pytest.mark.slow
@pytest.mark.sealed
def test_the_ported_scripts_reach_the_weights_of_lightning_the_trainer_and_ddp():
    for example in examples(COMING_FROM):
        Path(re.match(r"# (\w+\.py)\n", example)[1]).write_text(example)
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node", "2", "ddp_before.py"]
    subprocess.run(torchrun, check=True, timeout=300)
    scripts = """
        import os, runpy, torch
        ported = "lightning_after", "trainer_after", "ddp_after"
        for name in ("task", "language_task", *ported, "lightning_before", "trainer_before"):
            torch.save(runpy.run_path(f"{name}.py")["net"].state_dict(), f"{name}.pt")
            sys.modules.pop("task", None), sys.modules.pop("language_task", None)
            if name == "lightning_after":  # starting a worker for each of the others would only take time
                os.environ["TOWERFLOW_DEVICES"] = "1"
    """
    run_script(scripts)
    for start, before, after in [
        ("task", "lightning_before", "lightning_after"),
        ("language_task", "trainer_before", "trainer_after"),
        ("task", "ddp", "ddp_after"),
    ]:
        start, before, after = (torch.load(f"{name}.pt") for name in (start, before, after))
        assert max((before[name] - start[name]).abs().max() for name in start) > 3e-3
        assert_close(after, before, tolerance=1e-5)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for file, anchor in re.findall(r"\]\(([\w./-]*)#?([\w-]*)\)", page.read_text()):
        target = (page.parent / (file or page.name)).read_text(errors="replace")
        headings = re.findall(r"^#+ (.*)", target, re.MULTILINE)
        assert not anchor or anchor in [heading.lower().replace(" ", "-") for heading in headings]
