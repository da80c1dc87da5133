"""However a batch is nested, towers count, cut and receive it as a plain loop would see it."""

import collections.abc
import dataclasses
import types
from typing import Any

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.utils import rnn
from torch.utils.data import DataLoader
from torchvision import tv_tensors

import towerflow as tf
from tests.support.kit import Fetch, assert_close, on, on_one_and_two_devices, sync, train
from towerflow.device import inputs

Pair = collections.namedtuple("Pair", "x y")


@dataclasses.dataclass(frozen=True, slots=True)
class Fields:
    x: Any
    y: Any
    task: str = "regression"


class Movable:
    def __init__(self, x, y):
        self.x, self.y = x, y

    def to(self, device):
        return Movable(self.x.to(device), self.y.to(device))


class Pinnable:
    """The custom batch of the DataLoader's manual."""

    def __init__(self, x, y):
        self.x, self.y = x, y

    def pin_memory(self):
        return self


class CountsItsFields(Movable):
    def __len__(self):
        return len(vars(self))


class ReadOnly(collections.abc.Mapping):
    def __init__(self, x, y):
        self.store = {"x": x, "y": y}

    def __getitem__(self, key):
        return self.store[key]

    def __iter__(self):
        return iter(self.store)

    def __len__(self):
        return len(self.store)


class Writable(ReadOnly, collections.abc.MutableMapping):
    def __setitem__(self, key, value):
        self.store[key] = value

    def __delitem__(self, key):
        del self.store[key]


def last_steps(packed):
    return torch.stack([sequence[-1] for sequence in rnn.unpack_sequence(packed)])


def packed(x):
    sequences = [torch.cat([torch.zeros(number % 3, 3), row[None]]) for number, row in enumerate(x)]
    return rnn.pack_sequence(sequences, enforce_sorted=False)


def by_name(batch):
    return batch.x, batch.y


# How to wrap (x, y) into a datapoint, and how forward's arguments give them back.
NESTINGS = {
    "named tuple": (lambda x, y: [Pair(x, y)], by_name),
    "whole named tuple": (Pair, by_name),
    "dataclass": (lambda x, y: [Fields(x, y)], by_name),
    "whole dataclass": (Fields, by_name),
    "namespace": (lambda x, y: {"batch": types.SimpleNamespace(x=x, y=y)}, by_name),
    "object": (Movable, by_name),
    "object that pins itself": (Pinnable, by_name),
    "object that counts its fields": (CountsItsFields, by_name),
    "own mapping": (lambda x, y: [ReadOnly(x, y)], lambda batch: batch.store.values()),
    "own mutable mapping": (lambda x, y: [Writable(x, y)], lambda batch: batch.store.values()),
    "topk": (lambda x, y: [Pair(x, y.topk(1))], lambda batch: (batch.x, batch.y.values)),
    "user dict": (lambda x, y: [collections.UserDict(x=x, y=y)], lambda batch: (batch.data["x"], batch.data["y"])),
    "views": (lambda x, y: [{"views": [x, 2 * x], "y": y}], lambda batch: (batch["views"][1] / 2, batch["y"])),
    "nested views": (lambda x, y: [Pair([(x, x), {"z": x}], y)], lambda batch: (batch.x[1]["z"], batch.y)),
    "ragged rows": (lambda x, y: [Pair(list(x), y)], lambda batch: (torch.stack(batch.x), batch.y)),
    "packed": (lambda x, y: [Pair(packed(x), y)], lambda batch: (last_steps(batch.x), batch.y)),
    "sparse": (lambda x, y: [Pair(x.to_sparse(), y.to_sparse_csr())], lambda batch: [t.to_dense() for t in batch]),
    "jagged": (
        lambda x, y: [Pair(torch.nested.nested_tensor(list(x[:, None]), layout=torch.jagged), y)],
        lambda batch: (batch.x.values(), batch.y),
    ),
}


def linear(loss, dtype=torch.float32):
    torch.manual_seed(0)
    return tf.ModelDesc.wrap(nn.Linear(3, 1, dtype=dtype), loss, lambda parameters: torch.optim.SGD(parameters, 0.1))


def rows_of(*counts):
    generator = torch.Generator().manual_seed(1)
    return [(torch.randn(n, 3, generator=generator), torch.randn(n, 1, generator=generator)) for n in counts]


def stepped_on(batches, loss=lambda net, x, y: F.mse_loss(net(x), y), dtype=torch.float32):
    model = linear(loss, dtype)
    optimizer = model.optimizer()
    for batch in batches:
        optimizer.zero_grad()
        model(*batch).backward()
        optimizer.step()
    return model


def check_nesting(wrap, unwrap, split, devices):
    def loss(net, batch):
        x, y = unwrap(batch)
        return F.mse_loss(net(x), y)

    parts = rows_of(7, 4, 5, 9)
    joined = [[torch.cat(column) for column in zip(*parts[at : at + 2], strict=True)] for at in (0, 2)]
    data = [wrap(*batch) for batch in (joined if split else parts)]
    validation = tf.DataParallelInferenceRunner([wrap(*part) for part in parts], [tf.ScalarStats("loss")])
    trainer = train(validation, model=linear(loss), dataflow=data, split_batch=split, trainer=sync(2, devices))
    expected = stepped_on(joined)
    assert_close(trainer.model, expected)
    whole = expected(*(torch.cat(column) for column in zip(*parts, strict=True))).item()
    assert trainer.monitors.get_latest("validation_loss") == pytest.approx(whole, rel=1e-5)


@pytest.mark.filterwarnings("ignore:Sparse")
@pytest.mark.parametrize("split", [False, True], ids=["datapoint-each", "split"])
@pytest.mark.parametrize(("wrap", "unwrap"), NESTINGS.values(), ids=NESTINGS)
def test_unequal_parts_train_and_validate_as_the_joined_batch(wrap, unwrap, split, capsys):
    check_nesting(wrap, unwrap, split, 1)
    assert "WARNING" not in capsys.readouterr().out


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:Sparse")
def test_every_nesting_reaches_a_worker():
    def unwrap(batch):
        found = [NESTINGS[name][1](inner) for name, inner in batch.items()]
        return [sum(column) / len(found) for column in zip(*found, strict=True)]

    def wrap(x, y):
        made = {name: make(x, y) for name, (make, _) in NESTINGS.items() if name != "namespace"}
        return [{name: point[0] if type(point) is list else point for name, point in made.items()}]

    check_nesting(wrap, unwrap, True, 2)


def agreement(net, views):
    assert type(views) is list
    outputs = torch.stack([net(view) for view in views])
    return (outputs - outputs.mean(0)).square().mean()


@on_one_and_two_devices
def test_default_collation_shows_that_a_list_holds_views(devices, capsys):
    """The last batch has as many rows as there are views, and no other component helps."""
    loader = DataLoader([(list(torch.randn(2, 3)),) for _ in range(12)], 5)
    fetch = Fetch("views")
    trainer = train(fetch, model=linear(agreement), dataflow=loader, split_batch=True, trainer=sync(2, devices))
    assert_close(trainer.model, stepped_on(loader, agreement))
    assert_close([list(map(torch.tensor, seen)) for (seen,) in fetch.seen], [views for (views,) in loader])
    assert "WARNING" not in capsys.readouterr().out


@pytest.mark.parametrize("rows", [2, 4])
def test_collated_pairs_of_strings_are_cut_by_sample(rows):
    loader, fetch = DataLoader([((f"a{n}", f"b{n}"), torch.ones(3)) for n in range(rows)], rows), Fetch("pair")

    def loss(net, pair, x):
        assert [name[0] for names in pair for name in names] == ["a"] * len(x) + ["b"] * len(x)
        return net(x).mean()

    train(fetch, model=linear(loss), dataflow=loader, split_batch=True)
    assert fetch.seen == [[[[f"{side}{n}" for n in range(rows)] for side in "ab"]]]


@on_one_and_two_devices
def test_a_list_that_nothing_explains_is_rows_and_the_log_says_so_once(devices, capsys):
    def loss(net, images):
        return net(torch.stack(images)).square().mean()

    parts = [[list(torch.randn(count, 4, 3))] for count in (2, 5, 3, 6)]
    trainer = train(model=linear(loss), dataflow=parts, trainer=sync(2, devices))
    assert_close(trainer.model, stepped_on([[parts[at][0] + parts[at + 1][0]] for at in (0, 2)], loss))
    (line,) = (line for line in capsys.readouterr().out.splitlines() if "WARNING" in line)
    assert "taken for rows" in line and "batch_weight" in line


def test_use_list_needs_no_such_warning(capsys):
    flow = tf.BatchData(tf.DataFromArrays(np.ones((6, 3, 3), np.float32)), 3, use_list=True)
    train(model=linear(lambda net, images: net(torch.stack(images)).mean()), dataflow=flow)
    assert "WARNING" not in capsys.readouterr().out


def test_a_dataclass_is_stacked_and_passed_by_its_fields():
    ((x, y),) = rows_of(6)
    flow = tf.BatchData(tf.DataFromList(list(map(Fields, x, y)), shuffle=False), 6)
    model = linear(lambda net, x, y, task: F.mse_loss(net(x), y))
    assert_close(train(model=model, dataflow=flow, split_batch=True).model, stepped_on([(x, y)]))


def test_an_object_that_cannot_be_cut_is_weighed_by_its_length_and_not_split():
    class Graphs(Movable):
        def __len__(self):
            return len(self.y)

    def loss(net, graphs):
        return F.mse_loss(net(graphs.x).mean().expand_as(graphs.y), graphs.y)

    nodes, (few, many) = torch.randn(9, 3), (y for _, y in rows_of(1, 5))
    trainer = train(model=linear(loss), dataflow=[Graphs(nodes, few), Graphs(nodes, many)])
    assert_close(trainer.model, stepped_on([[Graphs(nodes, torch.cat([few, many]))]], loss))
    with pytest.raises(tf.TowerError, match=r"x has 9.*split_batch=False"):
        train(model=linear(loss), dataflow=[Graphs(nodes, many)], split_batch=True)


@pytest.mark.parametrize("wrap", [Movable, Fields])
def test_forward_gets_its_own_copy(wrap):
    batch = wrap(torch.ones(2, 3), torch.ones(2, 1))
    train(model=linear(lambda net, batch: net(batch.x.zero_()).mean()), dataflow=[batch])
    assert batch.x.all()


def test_objects_move_themselves_to_the_device():
    x = torch.ones(2, 3)
    moved, sequences, fields = inputs.tensors_on(torch.device("meta"), [Movable(x, x), packed(x), Fields(x, 1)], {})
    assert moved.x.is_meta and fields.x.is_meta and sequences.data.is_meta and sequences.batch_sizes.is_cpu


@on_one_and_two_devices
def test_an_input_keeps_its_subclass_and_its_need_of_a_gradient(devices):
    def loss(net, points, boxes):
        assert isinstance(boxes, tv_tensors.BoundingBoxes) and boxes.canvas_size == (9, 9)
        (slope,) = torch.autograd.grad(net(points).tanh().sum(), points, create_graph=True)
        return (slope - 1).square().mean()

    batch = [
        torch.randn(6, 3, requires_grad=True),
        tv_tensors.BoundingBoxes(torch.ones(6, 4), format="XYXY", canvas_size=(9, 9)),
    ]
    trainer = train(model=linear(loss), dataflow=[batch], split_batch=True, trainer=sync(2, devices))
    assert_close(trainer.model, stepped_on([batch], loss))


def intervals(net, times, y):
    return F.mse_loss(net((times - times[:, :1]).float()), y)


@pytest.mark.parametrize("source", [list, tf.StagingInput])
def test_cast_inputs_false_keeps_unix_times(source, capsys):
    data = [[1.7e9 + x.double(), y] for x, y in rows_of(6, 6)]
    trainer = train(model=linear(intervals), dataflow=source(data), split_batch=True, cast_inputs=False)
    assert_close(trainer.model, stepped_on(data, intervals))
    assert "WARNING" not in capsys.readouterr().out


def test_python_floats_are_stacked_without_losing_whole_units():
    (times,) = next(iter(tf.BatchData([[1.7e9 + 1], [1.7e9 + 2]], 2)))
    assert times[1] - times[0] == 1


@on_one_and_two_devices
def test_a_cast_that_loses_whole_units_warns_once(devices, capsys):
    data = [[1.7e9 + x.double(), y] for x, y in rows_of(6, 6, 6, 6)]
    train(model=linear(intervals), dataflow=data, trainer=sync(2, devices))
    assert capsys.readouterr().out.count("cast_inputs=False") == 1


def test_a_float64_model_gets_float64_in_training_and_prediction():
    def loss(net, x, y):
        return {"loss": F.mse_loss(net(x), y)}

    data, predicted = [[x.double() / 3, y.double() / 3] for x, y in rows_of(6, 6)], []
    predict = on(trigger=lambda self: predicted.extend(self.trainer.get_predictor(["x", "y"], ["loss"])(*data[0])))
    trainer = train(predict, model=linear(loss, torch.float64), dataflow=data, split_batch=True)
    expected = stepped_on(data, dtype=torch.float64)
    assert_close(trainer.model, expected, 1e-14)
    assert predicted == [pytest.approx(expected(*data[0]).item(), rel=1e-13)]


def test_one_float64_number_does_not_make_a_float64_model():
    model = linear(lambda net, x: net(x).mean() * net.temperature)
    model.temperature = nn.Parameter(torch.tensor(np.log(10)))
    train(model=model, dataflow=[[np.ones((2, 3))]])
    assert model.temperature.dtype == torch.float64 and model.temperature != np.log(10)


def test_cutting_a_mapping_leaves_the_users_own_whole():
    ((x, y),) = rows_of(6)
    batch = Writable(x, y)
    train(model=linear(lambda net, b: F.mse_loss(net(b["x"]), b["y"])), dataflow=[[batch]], split_batch=True)
    assert batch["x"] is x and batch["y"] is y


def test_a_size_and_an_object_that_refers_to_itself_arrive_as_they_are():
    def loss(net, x, y, size, linked):
        return F.mse_loss(net(x), y) * size.numel() / linked.root.x.numel()

    ((x, y),) = rows_of(6)
    linked = Movable(x, y)
    linked.root = linked
    assert_close(
        train(model=linear(loss), dataflow=[[x, y, x.shape, linked]], trainer=sync(1)).model, stepped_on([(x, y)])
    )


def test_every_part_gets_a_float_such_as_mixups():
    ((x, y),) = rows_of(7)
    model = linear(lambda net, x, y, share: F.mse_loss(net(x), y * share))
    assert_close(train(model=model, dataflow=[[x, y, 0.25]], split_batch=True).model, stepped_on([(x, y / 4)]))


def test_a_batch_with_no_boxes_is_still_data_wherever_they_stand():
    batches = rows_of(4, 5)
    model = linear(lambda net, boxes, x, y: F.mse_loss(net(x), y))
    train(model=model, dataflow=[[torch.ones(0, 4), x, y] for x, y in batches], trainer=sync(1))
    assert_close(model, stepped_on(batches))


@pytest.mark.parametrize("batch", [[torch.ones(0), torch.ones(0), torch.ones(3)], [range(3)]], ids=["empty", "opaque"])
def test_the_log_names_batch_weight_where_the_rows_are_in_doubt(batch, capsys):
    train(model=linear(lambda net, *_: net(torch.ones(3)).sum()), dataflow=[batch, batch])
    assert capsys.readouterr().out.count("define batch_weight") == 1
