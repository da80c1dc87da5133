import pytest
import torch

from towerflow.utils import linux


@pytest.fixture(autouse=True)
def one_thread(monkeypatch):
    """The networks here are tiny, and a second thread would only spin while other tests hold the cores."""
    monkeypatch.setattr(linux, "usable_cores", lambda: 1)  # A launch takes its default thread count from this.
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(threads)
