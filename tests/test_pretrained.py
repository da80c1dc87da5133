"""Starting from Hugging Face's folders and exporting to them, and checkpoints that leave parameters out."""

import json
import os
from pathlib import Path

import peft
import pytest
import torch
import transformers
from safetensors.torch import load_file
from torch import nn

import towerflow as tf
from tests.support.kit import Line, assert_same_bits
from tests.support.sharded_files import write_sharded
from tests.test_cli import files_in, refusal, towerflow  # noqa: F401
from towerflow import checkpoint
from towerflow.checkpoint import pretrained_folder
from towerflow.sessinit import names_loaded_by, read_weights

# ruff: noqa: F811
TOKENS = torch.tensor([[1, 5, 2, 7]])
SIZES = {"vocab_size": 16, "hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2}
SIZES |= {"bos_token_id": 0, "eos_token_id": 0}


def gpt2():
    return transformers.GPT2LMHeadModel(transformers.GPT2Config(**SIZES, n_positions=8)).eval()


def bert(kind):
    return kind(transformers.BertConfig(**SIZES, intermediate_size=8)).eval()


def with_lora(net, **more):
    return peft.get_peft_model(net, peft.LoraConfig(r=2, target_modules=["c_attn"], fan_in_fan_out=True, **more))


class Holder(tf.ModelDesc):
    def __init__(self, **parts):
        super().__init__()
        for name, part in parts.items():
            self.add_module(name, part)

    def forward(self, tokens):
        return {"logits": self.net(tokens).logits}


def wrapped(net):
    return tf.ModelDesc.wrap(net, lambda net, tokens: net(tokens).logits.sum(), torch.optim.SGD)


def state_of(model):
    state = checkpoint.of_weights(1, model.state_dict(keep_vars=True))
    return state | {"pretrained": checkpoint.pretrained.describe(model)}


@pytest.mark.parametrize("form", ["one", "several", "bare", "file", "bin"])
@pytest.mark.parametrize("hold", [wrapped, lambda net: Holder(net=net), lambda net: Holder(net=with_lora(net))])
def test_a_saved_model_loads_wherever_it_is_held(form, hold, capsys):
    source, net = gpt2(), gpt2()
    saved = source.transformer if form in ("bare", "file") else source
    saved.save_pretrained("saved", max_shard_size=1000 if form == "several" else "1GB")
    if form == "bin":
        torch.save(source.state_dict(), "saved/pytorch_model.bin"), os.unlink("saved/model.safetensors")
    init, model = tf.SmartInit("saved/model.safetensors" if form == "file" else "saved"), hold(net)
    capsys.readouterr()
    assert names_loaded_by(init, model) == {name for name in model.state_dict() if "lora" not in name}
    assert not capsys.readouterr().out
    init.init(model)
    assert torch.equal(net.eval()(TOKENS).logits, source(TOKENS).logits)
    log = capsys.readouterr().out
    assert "lm_head" not in log and "Not in the model" not in log
    assert ("matched to the model's net" in log) == isinstance(model, Holder)


def test_a_base_model_takes_its_part_under_old_names_too():
    source = bert(transformers.BertForSequenceClassification)
    Path("saved").mkdir()
    old = {name.replace("LayerNorm.weight", "LayerNorm.gamma"): t.normal_() for name, t in source.state_dict().items()}
    torch.save(old, "saved/pytorch_model.bin")
    tf.SmartInit("saved").init(net := bert(transformers.BertModel))
    assert_same_bits(net, source.bert)


def test_both_copies_of_a_module_that_peft_trains_are_loaded():
    (source := bert(transformers.BertForSequenceClassification)).save_pretrained("saved")
    config = peft.LoraConfig(task_type="SEQ_CLS", target_modules=["query"])
    tf.SmartInit("saved").init(model := peft.get_peft_model(bert(type(source)), config).eval())
    assert torch.equal(model(TOKENS).logits, source(TOKENS).logits)
    with model.disable_adapter():
        assert torch.equal(model(TOKENS).logits, source(TOKENS).logits)


def test_of_two_models_that_fit_the_user_chooses():
    (source := gpt2()).transformer.save_pretrained("saved")
    model = Holder(teacher=gpt2().requires_grad_(False), student=gpt2())
    with pytest.raises(ValueError, match="teacher and student equally well"):
        tf.SmartInit("saved").init(model)
    tf.SaverRestore("saved", prefix="student").init(model)
    assert_same_bits(model.student, source)
    assert not torch.equal(model.teacher.lm_head.weight, source.lm_head.weight)
    assert checkpoint.pretrained.describe(model)["prefix"] == "student."
    assert checkpoint.pretrained.describe(Line()) is None


def test_weights_that_transformers_would_rearrange_are_refused():
    config = transformers.MixtralConfig(**SIZES, intermediate_size=8, num_key_value_heads=2, num_local_experts=2)
    source, net = transformers.MixtralModel(config), transformers.MixtralModel(config)
    source.save_pretrained("published"), source.save_pretrained("as-it-is", save_original_format=False)
    with pytest.raises(ValueError, match="save_original_format=False"):
        tf.SmartInit("published").init(net)
    tf.SmartInit("as-it-is").init(net)
    assert_same_bits(net, source)


def test_quantised_weights_are_not_loaded_without_their_scales():
    (net := gpt2()).save_pretrained("saved", state_dict=net.state_dict() | {"lm_head.weight_scale": torch.ones(1)})
    Path("saved/config.json").write_text(json.dumps({"quantization_config": {"quant_method": "fp8"}}))
    with pytest.raises(ValueError, match=r"is quantised.*weight_scale"):
        tf.SmartInit("saved").init(net)


def test_a_predictor_fills_a_meta_model():
    (source := gpt2()).save_pretrained("saved")
    with torch.device("meta"):
        model = Holder(net=gpt2())
    config = tf.PredictConfig(model=model, session_init=tf.SmartInit("saved"), output_names=["logits"])
    torch.testing.assert_close(torch.as_tensor(tf.OfflinePredictor(config)(TOKENS)[0]), source(TOKENS).logits)


def test_a_folder_with_a_missing_or_foreign_file_is_refused(refusal):
    gpt2().save_pretrained("saved", max_shard_size=1000)
    next(Path("saved").glob("model-00002*")).unlink()
    assert "model-00002" in refusal("inspect", "saved")
    Path("saved/model.safetensors.index.json").write_text(json.dumps({"weight_map": {"w": "../w.safetensors"}}))
    assert "in its own folder" in refusal("inspect", "saved")


def test_the_log_folder_is_not_cleared_of_the_weights_that_the_run_loads():
    gpt2().save_pretrained("run")
    write_sharded(state_of(Line()), Path("run/best.pt"))
    tf.logger.set_logger_dir("run", "d")
    for path in ("run", "run/best.pt"):
        with pytest.raises(ValueError, match="Nothing was deleted"):
            tf.logger.finish_deleting(tf.sessinit.files_read_by(tf.SmartInit(path)))
    tf.logger.finish_deleting([])
    assert sorted(os.listdir("run")) == [".lock", "log.log"]


@pytest.mark.parametrize("write", [checkpoint.write, write_sharded])
def test_from_pretrained_loads_each_export_to_the_same_folder(write, towerflow, monkeypatch):
    Path("out").mkdir(), Path("out/tokenizer.json").write_text("mine")
    for most_bytes in (10**9, 1000, 2000, 10**9):
        monkeypatch.setattr(pretrained_folder, "MOST_BYTES_IN_A_FILE", most_bytes)
        model = Holder(net=gpt2().bfloat16(), probe=nn.Linear(1, 1))
        model.net.generation_config.max_length = 7
        write(state_of(model), Path("best.pt"))
        assert "probe.weight" in towerflow("export", "best.pt", "out").err
        net, report = transformers.AutoModelForCausalLM.from_pretrained("out", output_loading_info=True)
        assert not any(report.values()) and net.lm_head.weight is net.transformer.wte.weight
        assert net.config.architectures == ["GPT2LMHeadModel"] and net.generation_config.max_length == 7
        assert_same_bits(net, model.net)
        parts = list(Path("out").glob("*.safetensors"))
        assert sum(len(load_file(part)) for part in parts) == len(net.state_dict())
        assert (len(parts) > 1) == (most_bytes < 10**9) == Path("out/model.safetensors.index.json").exists()
    assert Path("out/tokenizer.json").read_text() == "mine" and model.net.config.architectures is None


def test_every_reader_takes_a_sharded_checkpoint(towerflow, refusal):
    Path("run").mkdir()
    write_sharded(state_of(source := Line()), Path("run/model-1.pt"), point_to=True)
    for path in ("run", "run/model-1.pt", "run/model-1"):
        assert "in 3 files" in towerflow("inspect", path).out
        assert {type(tensor) for tensor in read_weights(path).values()} == {torch.Tensor}
        tf.SmartInit(path).init(model := Line())
        assert_same_bits(model, source)
    assert "config.json" in towerflow("export", "run", "out").err
    for name, load in (("w.pt", torch.load), ("out/model.safetensors", load_file)):
        towerflow("export", "run", name)
        assert_same_bits(load(name), source.state_dict())
    before = files_in(".")
    for source, target in (("w.pt", "run/model-1.pt"), ("w.pt", "run/model-1.pt/index.pt"), ("out", "out")):
        assert "not overwritten" in refusal("export", source, target)
    assert files_in(".") == before
    next(Path("run/model-1.pt").glob("share*")).unlink()
    assert "is missing" in refusal("inspect", "run/model-1.pt")


def test_a_checkpoint_of_only_the_trained_parameters(towerflow, refusal, capsys):
    (base := gpt2()).save_pretrained("base")
    state = state_of(trained := with_lora(base, init_lora_weights=False).eval())
    checkpoint.write(state, Path("whole.pt"))
    frozen = [name for name, tensor in state["model"].items() if not tensor.requires_grad]
    unchanged = {name: checkpoint.digest(state["model"].pop(name)) for name in frozen}
    checkpoint.write(state | {"format_version": 3, "unchanged": unchanged}, Path("lora.pt"))
    assert f"{len(frozen)} parameters that the run did not change" in towerflow("inspect", "lora.pt").out
    assert "not included" in towerflow("export", "lora.pt", "lora.safetensors").err
    assert load_file("lora.safetensors").keys() == state["model"].keys()
    for name in ("lora.pt", "whole.pt"):
        assert "from_pretrained cannot load" in refusal("export", name, "out") and not Path("out").exists()

    tf.SmartInit("lora.pt").init(model := Holder(net=with_lora(gpt2())).eval())
    assert "has other values" in capsys.readouterr().out
    assert names_loaded_by(tf.SmartInit("lora.pt"), model) == {f"net.{name}" for name in state["model"]}
    tf.SmartInit("base").init(model), capsys.readouterr()
    tf.SmartInit("lora.pt").init(model)
    assert "WARNING" not in capsys.readouterr().out
    assert torch.equal(model.net(TOKENS).logits, trained(TOKENS).logits)
