import threading

import pytest

import towerflow as tf
from tests.support.kit import Fetch, line_data, line_flow, on, sync, train, wait_until
from towerflow.device import inputs


def fed(data, devices=1, **fields):
    trainer = train(fetch := Fetch("x", "y"), dataflow=None, data=data, trainer=sync(2, devices), **fields)
    return [[x.tolist(), y.tolist()] for x, y in fetch.seen], trainer.model.linear.weight.tolist()


@pytest.mark.parametrize("split_batch", [False, True])
@pytest.mark.parametrize("streamed", [False, True])
def test_input_sources_give_the_run_of_the_bare_flow(split_batch, streamed):
    def flow():
        return tf.MapData(line_flow(), list, one_to_one=not streamed)

    threads = {*threading.enumerate()}
    expected = fed(flow(), split_batch=split_batch, max_epoch=2)
    for source in (tf.FeedInput, tf.TFDatasetInput, lambda ds: tf.StagingInput(tf.QueueInput(ds), nr_stage=2)):
        assert fed(source(flow()), split_batch=split_batch, max_epoch=2) == expected
    assert {*threading.enumerate()} <= threads


@pytest.mark.slow
def test_each_device_stages_its_own_share():
    assert fed(tf.StagingInput(line_flow()), devices=2) == fed(line_flow())


@pytest.mark.parametrize("streamed", [False, True])
def test_staging_makes_the_tensors_ahead_of_the_step_and_off_its_thread(streamed, monkeypatch):
    makers, make = [], inputs._fresh_tensor
    monkeypatch.setattr(
        "towerflow.device.inputs._fresh_tensor", lambda *args: makers.append(threading.get_ident()) or make(*args)
    )
    components_a_step = 4
    waits = on(trigger_step=lambda self: wait_until(lambda: len(makers) == (self.global_step + 2) * components_a_step))
    flow = tf.MapData(line_flow(rows=400), list, one_to_one=not streamed)
    train(waits, dataflow=tf.StagingInput(flow, nr_stage=2), steps_per_epoch=3)
    assert threading.get_ident() not in makers


@pytest.mark.slow
def test_a_change_to_a_fed_flow_holds_from_the_next_step():
    x, y = line_data(4)
    zero = on(trigger_step=lambda self: y.fill(0))
    flow = tf.FeedInput(tf.BatchData(tf.DataFromArrays(x, y), 4))
    train(fetch := Fetch("y"), zero, dataflow=flow, trainer=sync(2, 2), steps_per_epoch=2)
    assert [bool(values.any()) for (values,) in fetch.seen] == [True, False]


def test_an_input_of_one_pass_ends_the_run(capsys):
    for data in (tf.FeedInput(line_flow(), infinite=False), tf.TFDatasetInput(iter(list(line_flow())))):
        assert len(fed(data, steps_per_epoch=3, max_epoch=9)[0]) == 5
        assert "ended after 10 datapoints" in capsys.readouterr().out
    assert len(fed(tf.TFDatasetInput(list(line_flow())), max_epoch=3)[0]) == 15
