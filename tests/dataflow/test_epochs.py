"""`set_epoch` is called as a DDP loop would call it."""

import pytest
from torch.utils.data import BatchSampler, ConcatDataset, DataLoader, DistributedSampler, IterableDataset, Subset

import towerflow as tf
from tests.support.datasets import SIZE, Rows, ToldRows
from tests.support.kit import TWO, Crash, Fetch, Line, crash_at, on, sync, train


class ToldStream(IterableDataset):
    __init__, __len__, set_epoch = Rows.__init__, Rows.__len__, ToldRows.set_epoch

    def __iter__(self):
        return (Rows.__getitem__(self, number) for number in range(SIZE))


class ToldFlow(tf.DataFlow):
    __init__, __len__, set_epoch, __iter__ = Rows.__init__, Rows.__len__, ToldRows.set_epoch, ToldStream.__iter__


class ForwardingLoader(DataLoader):
    def set_epoch(self, epoch):
        self.dataset.set_epoch(epoch)


class ToldBatches(BatchSampler):
    def set_epoch(self, epoch):
        self.sampler.set_epoch(epoch)


def indexed(rows):
    return tf.BatchData(tf.DataFromDataset(rows, shuffle=False), 2)


def shuffler(rank=0, ranks=1):
    return DistributedSampler(range(SIZE), ranks, rank)


def order_in(epoch, rank=0, ranks=1):
    sampler = shuffler(rank, ranks)
    sampler.set_epoch(epoch)
    return list(sampler)


def labels(source, *callbacks, devices=1, max_epoch=3, seen=None, **fields):
    """All that the towers were given, in order."""
    is_sharded = isinstance(source, tf.PerTowerInput)
    fields |= {"dataflow": None, "data": source} if is_sharded else {"dataflow": source, "split_batch": True}
    fetch = seen or Fetch("y")
    train(fetch, *callbacks, trainer=sync(2, devices), model=Line(), max_epoch=max_epoch, **fields)
    return [int(label) for (batch,) in fetch.seen for label in batch]


def told_labels(epochs):
    return [100 * epoch + number for epoch in epochs for number in range(SIZE)]


def sharded_orders(epochs):
    return [label for e in epochs for pair in zip(order_in(e, 0, 2), order_in(e, 1, 2), strict=True) for label in pair]


@pytest.mark.parametrize(
    "loader",
    [
        lambda: DataLoader(Rows(), 2, sampler=shuffler()),
        lambda: DataLoader(Rows(), batch_sampler=BatchSampler(shuffler(), 2, False)),
        lambda: DataLoader(Rows(), batch_sampler=ToldBatches(shuffler(), 2, False)),
        lambda: tf.QueueInput(tf.MapData(DataLoader(Rows(), 2, sampler=shuffler()), list)),
    ],
    ids=["sampler", "below a batch sampler", "batch sampler", "in a thread"],
)
def test_a_sampler_gives_the_orders_of_a_plain_loop(loader):
    assert labels(loader()) == order_in(0) + order_in(1) + order_in(2)


@pytest.mark.parametrize(
    ("kind", "wrap"),
    [
        (ToldRows, lambda rows: DataLoader(rows, 2)),
        (ToldRows, lambda rows: DataLoader(ConcatDataset([Subset(rows, range(3)), Subset(rows, range(3, SIZE))]), 2)),
        (ToldRows, lambda rows: ForwardingLoader(rows, 2)),
        (ToldRows, lambda rows: indexed(Subset(rows, range(SIZE)))),
        (ToldRows, lambda rows: tf.MultiThreadRunner(lambda: indexed(rows), 4, 2)),
        (ToldRows, lambda rows: tf.FeedInput(indexed(rows))),
        (ToldStream, lambda rows: DataLoader(rows, 2)),
        (ToldStream, lambda rows: tf.BatchData(rows, 2)),
        (ToldFlow, lambda rows: tf.BatchData(rows, 2)),
    ],
)
def test_a_dataset_is_told_once_for_each_pass_and_left_as_it_was(kind, wrap):
    assert labels(wrap(rows := kind())) == told_labels(range(3))
    assert rows.calls == [0, 1, 2] and "set_epoch" not in vars(rows)


def test_passes_are_counted_whatever_the_length_of_an_epoch():
    assert labels(tf.RepeatedData(indexed(ToldRows()), -1), steps_per_epoch=6, max_epoch=2) == told_labels(range(3))


def test_validation_is_not_told_and_does_not_disturb_training():
    rows, held_out = ToldRows(), ToldRows()
    runners = [tf.InferenceRunner(indexed(each), tf.ScalarStats("loss", str(id(each)))) for each in (rows, held_out)]
    assert labels(indexed(rows), *runners) == told_labels(range(3)) and rows.calls == [0, 1, 2] and not held_out.calls


def test_an_indexed_dataset_whose_length_changes_is_refused():
    class Growing(ToldRows):
        def __len__(self):
            return SIZE + self.base

    with pytest.raises(tf.TowerError, match=r"changed the length of Growing from 8 to 108.*DataLoader"):
        labels(indexed(Growing()))


def resumed_labels(make, stop, devices, between=lambda: None):
    """`make()` gives the source and callbacks. The run is stopped on one device and continued on `devices`."""
    saver = lambda: tf.PeriodicTrigger(tf.ModelSaver(), every_k_steps=stop)  # noqa: E731
    with pytest.raises(Crash):
        labels(*make(), saver(), crash_at(stop + 1), seen=(first := Fetch("y")), kind=tf.AutoResumeTrainConfig)
    between()
    rest = labels(*make(), saver(), devices=devices, kind=tf.AutoResumeTrainConfig)
    return [int(label) for (batch,) in first.seen[:stop] for label in batch] + rest


def shards(samplers):
    return tf.PerTowerInput(lambda tower, towers: DataLoader(Rows(), 1, sampler=samplers[tower]))


SOURCES = {
    "loader": (
        lambda: DataLoader(Rows(), 2, sampler=shuffler()),
        lambda epochs: [n for e in epochs for n in order_in(e)],
    ),
    "shards": (lambda: shards([shuffler(0, 2), shuffler(1, 2)]), sharded_orders),
    "indexed": (lambda: indexed(ToldRows()), told_labels),
}


@pytest.mark.parametrize(("stop", "devices"), [(4, 1), (6, 1), pytest.param(6, 2, marks=pytest.mark.slow)])
@pytest.mark.parametrize("source", SOURCES)
def test_a_resumed_run_continues_the_count(source, stop, devices, logdir):
    make, wanted = SOURCES[source]
    assert resumed_labels(lambda: [make()], stop, devices) == wanted(range(3))


@pytest.mark.slow
def test_data_processes_tell_their_own_copies(logdir):
    make = lambda: [tf.MultiProcessRunner(tf.MapData(indexed(ToldRows()), list), 3, 1)]  # noqa: E731
    assert resumed_labels(make, 6, 1) == told_labels(range(3))


@pytest.mark.parametrize("hook", ["before_epoch", "after_epoch"])
@pytest.mark.parametrize(("stop", "devices"), [(6, 1), (8, 1), pytest.param(6, 2, marks=pytest.mark.slow)])
@pytest.mark.parametrize("source", SOURCES)
def test_the_numbers_of_a_users_own_calls_hold(source, stop, devices, hook, logdir):
    def make():
        targets = {"loader": [shuffler()], "shards": [shuffler(0, 2), shuffler(1, 2)], "indexed": [ToldRows()]}[source]
        tell = on(**{hook: lambda self: [target.set_epoch(10 + self.epoch_num) for target in targets]})
        if source == "loader":
            return DataLoader(Rows(), 2, sampler=targets[0]), tell
        return shards(targets) if source == "shards" else indexed(targets[0]), tell

    epochs = [11, 12, 13] if hook == "before_epoch" else [0, 11, 12]
    assert resumed_labels(make, stop, devices) == SOURCES[source][1](epochs)
    assert "cannot continue exactly" not in (logdir / "log.log").read_text()


@pytest.mark.parametrize("devices", [1, TWO])
@pytest.mark.parametrize("source", SOURCES)
def test_a_run_that_never_called_it_finishes_its_pass_first(source, devices, logdir, monkeypatch):
    """As a checkpoint of the first release does. The second stop shows that the next checkpoint remembers it."""
    make, wanted = SOURCES[source]
    saver = lambda: tf.PeriodicTrigger(tf.ModelSaver(), every_k_steps=1)  # noqa: E731
    fields, fetches = {"kind": tf.AutoResumeTrainConfig}, [Fetch("y"), Fetch("y")]
    with monkeypatch.context() as patch, pytest.raises(Crash):
        patch.setattr("towerflow.dataflow.set_epoch.Announcer.announce", lambda self, lap: None)
        patch.setattr("towerflow.dataflow.set_epoch.EpochSetter.state_dict", lambda self: None)
        labels(make(), saver(), crash_at(5), seen=fetches[0], **fields)
    with pytest.raises(Crash):
        labels(make(), saver(), crash_at(7), seen=fetches[1], devices=devices, **fields)
    before = [int(label) for fetch in fetches for (batch,) in fetch.seen for label in batch]
    assert before + labels(make(), saver(), devices=devices, **fields) == wanted([0, 0, 2])


@pytest.mark.parametrize("make", [indexed, lambda rows: DataLoader(rows, 2)], ids=["indexed", "loader"])
def test_a_run_that_starts_at_a_later_epoch_starts_at_its_number(make):
    assert labels(make(ToldRows()), starting_epoch=3, max_epoch=4) == told_labels([2, 3])
