import pytest
import torch
from torch.optim import swa_utils

import towerflow as tf
from tests.support.kit import (
    EVERY_TRANSPORT,
    Crash,
    Line,
    Noisy,
    assert_close,
    assert_same_bits,
    crash_at,
    line_data,
    line_flow,
    on,
    seeded,
    sync,
    train,
)
from tests.support.plain_loop import plain_loop


def torchs_average(data, steps, decay=0.8):
    def update(step, model, optimizer):
        if step:
            averaged.update_parameters(model)

    averaged = swa_utils.AveragedModel(Noisy(), multi_avg_fn=swa_utils.get_ema_multi_avg_fn(decay), use_buffers=True)
    live = plain_loop(seeded(Noisy), data, 2, steps, 7, before_step=update)[0]
    averaged.update_parameters(live)
    averaged.module.body[1].num_batches_tracked.fill_(steps)  # torch averages the counter too
    return live, averaged.module.eval()


@EVERY_TRANSPORT
def test_it_equals_torchs_and_is_validated_and_saved_beside_the_live_weights(kind, devices, logdir):
    data = [[x + 5, y] for x, y in line_flow(shuffle=False)]
    live, average = torchs_average(data, 10)
    ema, flow = tf.WeightEMA(0.8), line_flow(rows=9)
    runners = [
        tf.DataParallelInferenceRunner(flow, tf.ScalarStats("loss", prefix), weights=weights)
        for prefix, weights in (("ema", ema), ("live", None))
    ]
    fields = {"model": seeded(Noisy), "dataflow": data, "max_epoch": 2}
    trainer = train(*runners, ema, tf.MaxSaver("ema_loss"), trainer=sync(2, devices, kind), **fields)
    assert_close(trainer.model, live, 1e-4)
    tf.SmartInit(logdir / "ema.pt").init(loaded := Noisy())
    assert_close(loaded, average, 1e-4)
    x, y = map(torch.tensor, line_data(9))
    for name, model in (("ema_loss", average), ("live_loss", live.eval())):
        assert trainer.monitors.get_latest(name) == pytest.approx(model(x, y)["loss"].item(), 1e-3)
    tf.SmartInit(logdir / "max-ema_loss.pt").init(loaded.eval())
    assert loaded(x, y)["loss"].item() == pytest.approx(
        max(v for _, v in trainer.monitors.get_history("ema_loss")), 1e-5
    )


def test_a_checkpoint_taken_while_it_is_applied_resumes_both_sets_of_weights(logdir):
    def run(*more, **fields):
        def save_inside(self):
            with ema.applied():
                saver.trigger()

        ema, saver = tf.WeightEMA(0.9), tf.ModelSaver()
        callbacks = ema, tf.PeriodicTrigger(saver, 1000), on(trigger=save_inside), *more
        return train(*callbacks, model=seeded(Noisy), max_epoch=3, **fields).model, ema.average

    tf.logger.set_logger_dir("unbroken")
    live, average = run()
    tf.logger.set_logger_dir(logdir)
    with pytest.raises(Crash):
        run(crash_at(12), kind=tf.AutoResumeTrainConfig)
    resumed, resumed_average = run(kind=tf.AutoResumeTrainConfig)
    assert_same_bits([resumed.state_dict(), resumed_average], [live.state_dict(), average])


def test_masks_stay_infinite_and_half_precision_weights_still_move():
    class Awkward(Line):
        def __init__(self):
            super().__init__()
            self.register_buffer("mask", torch.tensor([0, -torch.inf]))
            self.register_buffer("level", torch.ones(1, dtype=torch.bfloat16))

    lift = on(trigger_step=lambda self: self.trainer.model.level.fill_(2))
    train(ema := tf.WeightEMA(0.999), lift, model=Awkward(), steps_per_epoch=11)
    assert ema.average["mask"].tolist() == [0, -torch.inf]
    assert ema.average["level"].item() == pytest.approx(2 - 0.999**10)


def test_an_average_that_is_not_among_the_callbacks_is_refused():
    with pytest.raises(ValueError, match="must be among the callbacks"):
        train(tf.InferenceRunner(line_flow(), tf.ScalarStats("loss"), weights=tf.WeightEMA()))
