import numpy as np
import pytest
import torch
from safetensors.torch import save_file

import towerflow as tf
from tests.support.kit import Line, Noisy, assert_same_bits, on, train
from towerflow.sessinit import names_loaded_by
from towerflow.torch_utils.lazy import Lazy, Source, become


def loaded(init, model=None):
    init.init(model := model or Line())
    return model


@pytest.mark.parametrize(
    ("name", "save"),
    [
        ("w.pt", torch.save),
        ("w.pth", lambda weights, path: torch.save({"state_dict": weights, "epoch": 3}, path)),
        ("ddp.pt", lambda weights, path: torch.save({f"module.{k}": v for k, v in weights.items()}, path)),
        ("w.safetensors", save_file),
        ("w.npz", lambda weights, path: np.savez(path, **{k: v.numpy() for k, v in weights.items()})),
    ],
)
def test_files_of_each_kind_load(name, save):
    source = Line()
    save(source.state_dict(), name)
    assert_same_bits(loaded(tf.SmartInit(name)), source)


@pytest.mark.parametrize("path", ["log", "log/checkpoint", "log/model-5", "log/model-5.pt"])
def test_a_checkpoint_gives_only_its_weights(path, logdir):
    trained, seen = train(tf.ModelSaver()).model, []
    watch = on(before_train=lambda self: seen.extend([self.global_step, self.trainer.state_dict()]))
    train(watch, session_init=tf.SmartInit(path))
    assert seen[0] == 0 and seen[1]["optimizer"]["state"] == {}
    assert_same_bits(seen[1]["model"], trained)


def test_a_list_loads_in_turn_and_nothing_loads_nothing():
    model = loaded(tf.SmartInit([Line().state_dict(), None, "", {"linear.bias": np.float32([4])}]))
    assert model.linear.bias.item() == 4


def test_unmatched_names_warn_and_no_match_fails(capsys):
    loaded(tf.SmartInit({**Line().state_dict(), "spare": torch.ones(1)}), Noisy())
    log = capsys.readouterr().out
    assert "Not in the model: spare" in log and "not loaded: body.0.weight" in log
    with pytest.raises(ValueError, match=r"No weight .* matches.*prefix"):
        loaded(tf.SmartInit({"weight": torch.ones(1, 3)}))


def test_a_shape_of_equal_size_is_not_reshaped():
    weights = {"linear.weight": torch.ones(3, 1), "linear.bias": torch.tensor([4.0])}
    with pytest.raises(ValueError, match=r"linear.weight is \(3, 1\).*ignore_mismatch"):
        loaded(tf.SmartInit(weights))
    model = loaded(tf.SmartInit(weights, ignore_mismatch=True))
    assert model.linear.bias.item() == 4 and not model.linear.weight.eq(1).any()


def test_prefix_and_ignore():
    torch.save({"weight": torch.ones(1, 3), "bias": torch.tensor([4.0])}, "w.pt")
    model = loaded(tf.SaverRestore("w.pt", prefix="linear", ignore=["bias"]))
    assert model.linear.weight.eq(1).all() and model.linear.bias.item() != 4


@pytest.mark.parametrize("compiled_first", [True, False])
def test_a_compiled_part_and_a_flipped_array_load(compiled_first):
    def net(compiled):
        layer = torch.nn.Linear(3, 2)
        return torch.nn.Sequential(torch.compile(layer) if compiled else layer, torch.nn.Linear(2, 1))

    source, target = net(compiled_first), net(not compiled_first)
    tf.SmartInit({name: value.numpy()[::-1] for name, value in source.state_dict().items()}).init(target)
    assert torch.equal(target[0].weight, source[0].weight.flip(0))


def test_only_the_built_in_initialisers_tell_what_they_load():
    class Own(tf.DictRestore):
        def _run_init(self, sess):
            pass

    weights = {"linear.weight": torch.ones(3, 1), "linear.bias": torch.ones(1)}
    chain = tf.SmartInit([Own(Line().state_dict()), weights], ignore_mismatch=True)
    assert names_loaded_by(chain, Line()) == {"linear.bias"}


def test_lazy_parameters_are_loaded_and_no_module_keeps_a_lazy_one():
    class Kept(Source):
        def write(self, whole):
            self.values = whole

    class Assigning(torch.nn.Linear):
        def _load_from_state_dict(self, state, prefix, *_):
            self.weight = torch.nn.Parameter(state[f"{prefix}weight"])

    source = torch.nn.Sequential(torch.nn.Linear(3, 2), torch.nn.Linear(2, 1))
    save_file(source.state_dict(), "w.safetensors")
    model = torch.nn.Sequential(torch.nn.Linear(3, 2), Assigning(2, 1))
    become(model[0].weight, Lazy(kept := Kept((2, 3), torch.float32)))
    tf.SmartInit("w.safetensors").init(model)
    assert torch.equal(kept.values, source[0].weight) and torch.equal(model[1].weight, source[1].weight)
    assert type(model[1].weight) is torch.nn.Parameter
