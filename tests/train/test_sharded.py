"""The sharded trainer makes the synchronous step."""

import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import towerflow as tf
from tests.support import sharded_models as models
from tests.support.kit import TWO, assert_close, assert_same_bits, on, seeded, sync, train
from tests.support.plain_loop import plain_loop
from tests.support.sharded_models import Block, Deep, token_batches, token_flow
from towerflow.sharded import units

THREE = pytest.param(3, marks=pytest.mark.slow)


def sharded(towers=4, devices=1, **keywords):
    return sync(towers, devices, tf.SyncMultiGPUTrainerSharded, **keywords)


def compare(model, trainer, steps=4, clip=None, tolerance=2e-5, autocast=None, **fields):
    wanted, optimizer, _ = plain_loop(model, token_batches(), trainer.towers, steps, 7, clip=clip, autocast=autocast)
    train(model=model, trainer=trainer, dataflow=token_flow(), steps_per_epoch=steps, clip_grad_norm=clip, **fields)
    assert_close(model, wanted, tolerance)
    assert_close(trainer.state_dict()["optimizer"]["state"], optimizer.state_dict()["state"], tolerance)


@pytest.mark.parametrize("devices", [1, TWO, THREE])
def test_it_equals_the_plain_loop(devices):
    model = seeded(Deep)
    kinds, parameters = [type(m) for m in model.modules()], list(model.parameters())
    compare(model, trainer := sharded(4, devices), clip=0.5)
    assert kinds == [type(m) for m in model.modules()]
    assert all(
        old is new and type(new) is nn.Parameter for old, new in zip(parameters, model.parameters(), strict=True)
    )
    assert (trainer.get_stats()["bytes_sent"] > 0) == (devices > 1)


UNUSUAL = (models.Branching, models.Checkpointed, models.Leaky, models.Reaching, models.Writing, models.Recurrent)


@pytest.mark.parametrize("kind", [*UNUSUAL, models.HandTuned])
@pytest.mark.parametrize("devices", [1, THREE])
def test_what_fully_shard_alone_gets_wrong_is_right(kind, devices):
    wanted = seeded(kind)
    model = seeded(kind)
    wanted.__deepcopy__ = lambda memo: seeded(kind)  # with its hooks
    wanted, _, _ = plain_loop(wanted, token_batches(), 4, 4, 7)
    train(model=model, trainer=sharded(4, devices), dataflow=token_flow(), steps_per_epoch=4)
    assert_close(model, wanted)


def test_forward_may_take_gradients_of_its_own():
    compare(seeded(models.Adversarial), sharded(1))


def test_a_module_that_the_user_has_compiled():
    model = seeded(Deep)
    wanted, _, _ = plain_loop(model, token_batches(), 2, 2, 7)
    model.body = torch.compile(model.body, backend="eager")
    assert_close(train(model=model, trainer=sharded(2), dataflow=token_flow(), steps_per_epoch=2).model, wanted)


def test_swapping_data_keeps_the_old_values_and_edits_of_the_optimizer_hold_or_raise():
    def swap(self):
        weight, state = self.trainer.model.embed.weight, self.trainer.optimizer.state
        backup, weight.data = weight.data, torch.zeros(11, 7)
        assert not weight.any()
        weight.data = backup
        state[weight]["exp_avg"].zero_()
        for edit in (state.clear, state[weight].clear, state[weight]["step"].zero_) if self.trainer is own else ():
            with pytest.raises(RuntimeError, match="load_state_dict"):
                edit()

    fields, own = {"dataflow": token_flow(), "max_epoch": 2}, sharded(2)
    got, wanted = (train(on(trigger_epoch=swap), model=seeded(Deep), trainer=t, **fields) for t in (own, sync(2)))
    assert_close(got.model, wanted.model)


def test_bf16():
    compare(seeded(Deep), sharded(2), autocast=torch.bfloat16, precision="bf16")


@pytest.mark.slow
def test_fp16_skips_the_steps_that_overflow_on_every_device():
    fields = {"dataflow": token_flow(), "max_epoch": 2, "precision": "fp16"}
    got, wanted = (train(model=seeded(Deep), trainer=trainer, **fields) for trainer in (sharded(2, 2), sync(2)))
    assert 0 < got.optimizer.state[got.model.scale]["step"] < got.global_step
    assert_close(got.model, wanted.model, 1e-3)


def test_the_blocks_are_compiled_once(monkeypatch):
    graphs, compile = [], torch.compile
    backend = lambda graph, inputs: graphs.append(graph) or graph.forward  # noqa: E731
    monkeypatch.setattr(torch, "compile", lambda model, mode: compile(model, backend=backend))
    compare(seeded(Deep), sharded(2), compile=True)
    assert 1 <= len(graphs) <= 2  # one block has frozen parameters


@pytest.mark.slow
def test_a_transformer_with_an_adapter_checkpointing_and_a_third_partys_optimizer():
    import peft
    import pytorch_optimizer
    import transformers

    config = transformers.LlamaConfig(
        vocab_size=11, hidden_size=16, intermediate_size=20, num_hidden_layers=2, num_attention_heads=2
    )
    net = transformers.LlamaForCausalLM(config)
    net.gradient_checkpointing_enable()
    net = peft.get_peft_model(net, peft.LoraConfig(r=2, init_lora_weights=False, modules_to_save=["norm"]))
    model = tf.ModelDesc.wrap(
        net, lambda net, x, y: net(x, labels=x).loss, lambda p: pytorch_optimizer.AdaBelief(p, 0.01, eps=1e-8)
    )
    compare(model, sharded(3, 2), clip=0.1, tolerance=1e-4)


class Contrastive(Deep):
    def __init__(self):
        super().__init__()
        self.blocks[1].norm = nn.SyncBatchNorm(4)

    def body(self, x, tokens):
        x = super().body(x, tokens)
        x = self.blocks[0](x) if tokens[0, 0] > 5 else x
        return x * tf.gather_rows(x).square().mean()


@pytest.mark.slow
def test_towers_on_devices_of_their_own_meet_at_collectives():
    fields = {"dataflow": token_flow(), "max_epoch": 2}
    wanted = train(model=seeded(Contrastive), trainer=sync(3), **fields)
    assert_close(train(model=seeded(Contrastive), trainer=sharded(3, 3), **fields).model, wanted.model)


def test_towers_that_share_a_device_cannot_meet_and_the_model_is_left_whole():
    with pytest.raises(ValueError, match=r"SyncBatchNorm.*as many devices as towers"):
        train(model=(model := seeded(Contrastive)), trainer=sharded(2), dataflow=token_flow())
    model.blocks[1].norm, model.batch_weight = nn.Identity(), lambda *_: 1
    before = copy.deepcopy(model.state_dict())
    with pytest.raises(tf.TowerError, match=r"collective.*as many devices as towers"):
        train(model=model, trainer=sharded(2), dataflow=token_flow())
    assert_same_bits(dict(model.named_parameters()), {name: before[name] for name, _ in model.named_parameters()})


def third_party(name):
    return lambda parameters: getattr(pytest.importorskip("pytorch_optimizer"), name)(parameters)


@pytest.mark.parametrize(
    "make", [torch.optim.Adafactor, third_party("Lamb"), third_party("AdamP"), third_party("Adai")]
)
def test_an_optimizer_that_needs_whole_tensors_is_refused(make):
    model = seeded(Deep)
    model.optimizer = lambda: make(model.parameters())
    with pytest.raises((ValueError, tf.TowerError), match=r"needs whole tensors.*SyncMultiGPUTrainer"):
        train(model=model, trainer=sharded(2), dataflow=token_flow())


@pytest.mark.parametrize("name", ["SGD", "Adagrad", "NAdam", "RMSprop", "Rprop", "ASGD"])
def test_torchs_other_optimizers_resume(name, logdir):
    class Own(Deep):
        def optimizer(self):
            return getattr(torch.optim, name)(self.parameters(), lr=0.01)

    wanted, _, _ = plain_loop(seeded(Own), token_batches(), 2, 4, 7)
    for epochs in (1, 2):
        fields = {"dataflow": token_flow(), "steps_per_epoch": 2, "max_epoch": epochs, "kind": tf.AutoResumeTrainConfig}
        trainer = train(tf.ModelSaver(), model=seeded(Own), trainer=sharded(2), **fields)
    assert_close(trainer.model, wanted)


def test_units_are_the_repeated_blocks_unless_they_are_named():
    model, names = Deep(), [name for name, _ in Deep().named_parameters()]
    chosen = units.choose(model, None)
    assert list(chosen) == [None, "blocks.0", "blocks.1", "blocks.2"]
    assert [names[n] for n in chosen[None]] == ["scale", "embed.weight", "unused.weight", "unused.bias"]
    assert list(units.choose(model, [Block])) == list(chosen) and list(units.choose(model, [])) == [None]
    by_layer = units.choose(model, lambda module: isinstance(module, (nn.Linear, nn.Embedding)))
    assert "blocks.1.linear" in by_layer and names.index("embed.weight") in by_layer[None]  # as it is tied
    with pytest.raises(ValueError, match="matches no module"):
        units.choose(model, nn.Conv2d)
    with pytest.raises(TypeError, match="module classes"):
        sharded(units="Block")
    compare(seeded(Deep), sharded(2, units=[Block, nn.Linear]))


def test_parameters_that_share_memory_are_refused():
    model = seeded(Deep)
    model.unused.weight = nn.Parameter(model.embed.weight.detach()[:2, :2])
    with pytest.raises(ValueError, match=r"embed\.weight shares its memory"):
        train(model=model, trainer=sharded(2), dataflow=token_flow())


@pytest.mark.parametrize("devices", [1, THREE])
def test_callbacks_do_what_they_do_without_sharding(devices):
    def run(trainer, folder):
        def edit(self):
            block = self.trainer.model.blocks[1]
            with torch.no_grad():
                block.linear.weight[2:4].mul_(0.5)
            block.norm.requires_grad_(self.epoch_num > 1)
            self.trainer.monitors.put_scalar("size", block.linear.weight.norm())
            with self.trainer.whole_model() as model:
                assert model.embed.weight.data_ptr() == model.head.weight.data_ptr()
                model.embed.weight.detach().numpy()[0] += 0.1
                generated = model(torch.arange(4)[None], torch.tensor([1]))["logits"]
            self.trainer.monitors.put_scalar("generated", generated.sum())

        tf.logger.set_logger_dir(folder)
        held = tf.DataFromList([*token_batches(3, seed=1), *token_batches(1, rows=7, seed=2)], shuffle=False)
        callbacks = [
            ema := tf.WeightEMA(0.7),
            tf.ScheduledHyperParamSetter("learning_rate", [(1, 0.02)]),
            tf.ScheduledHyperParamSetter("scale", [(2, 0.5)]),
            tf.DataParallelInferenceRunner(held, [tf.ScalarStats("loss")]),
            tf.MinSaver("validation_loss"),
            tf.InferenceRunner(held, [tf.ScalarStats("loss", prefix="average")], weights=ema),
            on(trigger_epoch=edit),
        ]
        train(*callbacks, model=seeded(Deep), trainer=trainer, dataflow=token_flow(), max_epoch=3, clip_grad_norm=1)
        stats = {
            name: trainer.monitors.get_history(name)
            for name in ("validation_loss", "average_loss", "size", "generated")
        }
        files = {name: tf.read_weights(f"{folder}/{name}") for name in ("ema", "min-validation_loss")}
        norms = trainer.get_stats()["gradient_norms_before"]
        return {"stats": stats, "files": files, "norms": norms, "model": trainer.model.state_dict()}, ema.average

    (got, average), (wanted, wanted_average) = run(sharded(4, devices), "sharded"), run(sync(4), "whole")
    assert_close(got, wanted)
    assert_close({name: value.clone() for name, value in average.items()}, wanted_average)


@pytest.mark.slow
def test_a_loop_of_ones_own_gets_whole_gradients():
    model, (x, y) = seeded(Deep), token_batches(1, rows=6)[0]
    model.batch_weight = lambda x, y: len(y)
    for block in model.blocks:
        block.drop.p = 0
    plain = copy.deepcopy(model)
    F.cross_entropy(plain(torch.tensor(x), torch.tensor(y))["logits"], torch.tensor(y)).backward()
    with sharded(2, 2).start(tf.TrainConfig(model=model, steps_per_epoch=5)) as run:
        run.step([x, y])
        assert_close(run.gradients(), {n: p.grad for n, p in plain.named_parameters() if p.grad is not None})


def test_a_weight_that_is_kept_beyond_its_unit_raises_where_torch_would_crash():
    model, kept = seeded(Deep), []
    model.blocks[1].linear.register_forward_hook(lambda module, *_: kept.append(module.weight.detach()))
    model.head.register_forward_hook(lambda module, inputs, output: output + kept.pop().sum())
    with pytest.raises(tf.TowerError, match="Keep a clone"):
        train(model=model, trainer=sharded(2), dataflow=token_flow())


def test_a_view_from_before_the_launch_is_reported(logdir):
    stale = (model := seeded(Deep)).blocks[2].norm.weight.detach()
    train(model=model, trainer=sharded(2), dataflow=token_flow())
    assert (stale == 1).all() and "starting values of blocks.2.norm.weight, as" in (logdir / "log.log").read_text()
