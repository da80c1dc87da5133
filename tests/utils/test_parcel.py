import importlib.util
import socket
import sys
import threading

import numpy as np
import pytest
import torch

import towerflow as tf
from towerflow.processes.channel import Channel, PeerLost
from towerflow.processes.serialization import Serialized


@pytest.mark.parametrize("rows", [0, 3, 100_000])
def test_arrays_and_tensors_cross_a_channel_whole(rows):
    numbers = torch.arange(rows * 2).view(rows, 2)
    sent = [numbers.T, numbers.bfloat16(), numbers > 2, torch.tensor(1.5), numbers.numpy()[::2], numbers.to_sparse()]
    ours, theirs = map(Channel, socket.socketpair())
    sender = threading.Thread(target=lambda: (theirs.send(sent), theirs.close()))
    sender.start()
    torch.testing.assert_close(ours.receive(), sent, rtol=0, atol=0)
    with pytest.raises(PeerLost):
        ours.receive()
    sender.join()
    ours.close()


@pytest.mark.parametrize("spin_seconds", [0, 0.001, 60])
def test_plain_bytes_and_pickles_keep_their_order_whether_or_not_the_reader_spins(spin_seconds):
    sent = [b"", ("a", 1), b"x" * 1_000_000, None, b"\0"]
    ours, theirs = map(Channel, socket.socketpair())
    (sender := threading.Timer(0.01, lambda: (*map(theirs.send, sent), theirs.close()))).start()
    assert [ours.receive(spin_seconds) for _ in sent] == sent
    with pytest.raises(PeerLost):
        ours.receive(spin_seconds)
    sender.join()
    ours.close()


def test_a_large_array_is_shared_until_it_is_written_to():
    parcel = Serialized.pack(np.zeros(1_000_000))
    first, second = parcel.open(share=True), parcel.open(share=True)
    first[0] = 1
    assert len(parcel.payload) < 1000 and second[0] == 0 and not first.flags.owndata


def test_code_from_a_file_that_cannot_be_imported_reaches_a_process(tmp_path, monkeypatch):
    (tmp_path / "hidden").mkdir()
    (tmp_path / "hidden/loaded_by_path.py").write_text("def double(datapoint):\n    return [2 * datapoint[0]]\n")
    spec = importlib.util.spec_from_file_location("loaded_by_path", tmp_path / "hidden/loaded_by_path.py")
    monkeypatch.setitem(sys.modules, "loaded_by_path", module := importlib.util.module_from_spec(spec))
    spec.loader.exec_module(module)
    assert list(tf.MultiProcessRunner(tf.MapData([[1], [2]], module.double), 2, 1)) == [[2], [4]]
