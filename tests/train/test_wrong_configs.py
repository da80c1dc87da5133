"""A wrong config fails before or at the first step, with the cause and the fix."""

import threading

import numpy as np
import pytest
import torch
from torch import nn

import towerflow as tf
from tests.support.kit import Fetch, Line, line_data, line_flow, on, sync, train

X, Y = line_data(4)


def line_with(**members):
    return type("Changed", (Line,), members)()


def holding(module):
    model = Line()
    model.extra = module
    return model


def validating(flow, name="loss"):
    return {"callbacks": [tf.InferenceRunner(flow, tf.ScalarStats(name))]}


def setting(name):
    return {"callbacks": [tf.ScheduledHyperParamSetter(name, [(9, 0.1)])]}


WRONG = {
    "hyper-parameter": (lambda: setting("learning_rte"), "no hyper-parameter 'learning_rte'.*mean 'learning_rate'"),
    "model attribute": (lambda: setting("gian"), "Did you mean 'gain'"),
    "fetch": (lambda: {"callbacks": [Fetch("predicton")]}, "'predicton'.*Did you mean 'prediction'"),
    "validation tensor": (lambda: validating(line_flow(), "los"), "'los'.*Did you mean 'loss'"),
    "validation datapoint": (lambda: validating([[X]]), "does not fit forward"),
    "empty validation": (lambda: validating([]), "validation dataflow is empty.*remainder=True"),
    "filtered validation": (lambda: validating(tf.MapData(line_flow(), lambda _: None)), "is empty"),
    "missing folder": (lambda: {"dataflow": tf.dataset.ImageFolder("nowhere")}, "no folder .*nowhere. Check the path"),
    "missing weights": (lambda: {"session_init": tf.SmartInit("none.pt")}, "no file .*none.pt"),
    "no log folder": (lambda: {"callbacks": [tf.ModelSaver()]}, "set_logger_dir"),
    "no folder to resume": (lambda: {"kind": tf.AutoResumeTrainConfig}, "set_logger_dir"),
    "empty": (lambda: {"dataflow": tf.BatchData(tf.DataFromArrays(X, Y), 5)}, "is empty.*remainder=True"),
    "all filtered": (lambda: {"dataflow": tf.MapData(line_flow(), lambda _: None)}, "is empty.*filters"),
    "no length": (lambda: {"dataflow": iter([[X, Y]])}, "needs steps_per_epoch"),
    "spent iterator": (lambda: {"dataflow": iter([[X, Y]]), "steps_per_epoch": 3}, "cannot start again"),
    "no data": (lambda: {"dataflow": None}, "Pass dataflow="),
    "data twice": (lambda: {"data": line_flow()}, "not both"),
    "a path for data": (lambda: {"dataflow": "images/"}, "ImageFolder"),
    "too many components": (lambda: {"dataflow": [[X, Y, Y]]}, r"3 component.*does not fit forward\(x, y\)"),
    "too few components": (lambda: {"dataflow": [[X]]}, "missing a required argument: 'y'"),
    "wrong key": (lambda: {"dataflow": [{"x": X, "label": Y}]}, "does not fit forward.*a dict by name"),
    "no components": (lambda: {"dataflow": [3]}, "list or a dict of components"),
    "wrong shape": (lambda: {"dataflow": [[np.zeros((4, 9)), Y]]}, "tower 0 at step 1.*cannot be multiplied"),
    "uneven split": (lambda: {"dataflow": [[X, Y[:3]]], "split_batch": True}, "component 1 has 3.*BatchData"),
    "vector loss": (lambda: {"model": line_with(forward=lambda s, x, y: s.linear(x))}, r"scalar.*\.mean\(\)"),
    "no loss": (lambda: {"model": line_with(forward=lambda s, x, y: {"cost": x})}, "'cost'.*without 'loss'"),
    "frozen": (lambda: {"model": Line().requires_grad_(False)}, "trainable parameter. Unfreeze"),
    "no optimizer": (lambda: {"model": line_with(optimizer=tf.ModelDesc.optimizer)}, r"define optimizer\(\)"),
    "optimizer not returned": (lambda: {"model": line_with(optimizer=lambda s: None)}, "must return a torch optim"),
    "foreign parameter": (
        lambda: {"model": line_with(optimizer=lambda s: torch.optim.SGD([nn.Parameter(torch.ones(1))]))},
        "not among the model's parameters",
    ),
    "negative weight": (lambda: {"model": line_with(batch_weight=lambda s, x, y: -1)}, "batch_weight returned -1"),
    "plain module": (lambda: {"model": nn.Linear(3, 1)}, "ModelDesc.wrap"),
    "lazy": (lambda: {"model": holding(nn.LazyLinear(3))}, "Run it once"),
    "SyncBatchNorm": (
        lambda: {"model": holding(nn.SyncBatchNorm(3)), "trainer": tf.ParameterAveragingTrainer(2, devices=1)},
        "needs a synchronous trainer.*or BatchNorm",
    ),
    "new parameter": (
        lambda: {"callbacks": [on(before_train=lambda s: s.trainer.model.add_module("new", nn.Linear(1, 1)))]},
        "added, removed, replaced or resized",
    ),
    "unpicklable": (lambda: {"model": holding(threading.Lock()), "trainer": sync(2, 2)}, "lock.*devices=1"),
    "a class for a callback": (lambda: {"callbacks": [tf.ModelSaver]}, "instances of Callback"),
    "state that is never loaded": (
        lambda: {"callbacks": [type("Half", (tf.Callback,), {"state_dict": lambda self: {"a": 1}})()]},
        "no load_state_dict",
    ),
    "precision": (lambda: {"precision": "half"}, "one of 'fp32', 'bf16', 'fp16'"),
    "clipping": (lambda: {"clip_grad_norm": 0}, "above 0"),
    "a path for session_init": (lambda: {"session_init": "model.pt"}, "SmartInit"),
    "towers": (lambda: {"trainer": tf.SyncMultiGPUTrainer("4")}, "number of towers"),
    "absent GPU": (lambda: {"trainer": tf.SimpleTrainer(devices=["cuda:99"])}, "no cuda:99"),
}


@pytest.mark.parametrize("case", WRONG)
def test_wrong_config(case):
    make, message = WRONG[case]
    steps = []
    with pytest.raises(Exception, match=f"(?s){message}"):
        fields = make()
        train(*fields.pop("callbacks", ()), on(trigger_step=lambda self: steps.append(1)), **fields)
    assert not steps
