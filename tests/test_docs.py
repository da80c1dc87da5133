import re
import runpy
from pathlib import Path

import pytest

from tests.support.kit import ROOT, run_script, stats_in

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def examples(page):
    return re.findall(r"```python\n(.*?)```", page.read_text(), re.DOTALL)


@pytest.mark.slow
def test_the_readmes_example_learns():
    run_script(examples(PAGES[0])[0])
    assert stats_in("train_log/demo")[-1]["val-error"] < 0.1


@pytest.mark.fresh_workers
@pytest.mark.parametrize(
    "example",
    [pytest.param(text, id=f"{page.name}-{n}") for page in PAGES[1:] for n, text in enumerate(examples(page))],
)
def test_examples_hold(example):
    assert "assert " in example
    Path("example.py").write_text(example)
    runpy.run_path("example.py", run_name="__main__")


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for file, anchor in re.findall(r"\]\(([\w./-]*)#?([\w-]*)\)", page.read_text()):
        target = (page.parent / (file or page.name)).read_text(errors="replace")
        headings = re.findall(r"^#+ (.*)", target, re.MULTILINE)
        assert not anchor or anchor in [heading.lower().replace(" ", "-") for heading in headings]
