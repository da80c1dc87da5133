import re

import api_reference
from towerflow import api, dataset, estimator, imgaug


def test_the_page_is_current():
    assert api_reference.PAGE.read_text("utf-8") == api_reference.page(), "Run python tools/api_reference.py."


def test_it_has_every_public_name():
    listed = re.findall(r"^\| `(\w+)", api_reference.page(), re.MULTILINE)
    assert set(listed) == {name for module in (api, dataset, imgaug, estimator) for name in module.__all__}
