"""A model built on the meta device must start as the same model built on the CPU does, or be refused."""

import random

import numpy as np
import pytest
import torch
from torch import nn

from towerflow import ModelDesc
from towerflow.torch_utils import lazy
from towerflow.train.meta_model import MetaModel


class Held(lazy.Source):
    def __init__(self, like):
        super().__init__(like.shape, like.dtype)
        self.values, self.uses = torch.full(like.shape, torch.nan, dtype=like.dtype), 0

    def read(self):
        self.uses += 1
        return self.values.clone()

    def write(self, whole):
        self.uses += 1
        self.values = whole.clone()


def on_meta(build):
    with torch.device("meta"):
        return build()


def start(model, seed=0, provided=(), sharded=False):
    meta = MetaModel(model)
    meta.allocate(parameters=not sharded)
    for parameter in model.parameters():
        if parameter.is_meta:
            lazy.become(parameter, lazy.Lazy(Held(parameter)))
    meta.initialise(seed, provided)
    return meta


def filled(model, **options):
    start(model, **options).check()
    return values(model)


def values(model):
    return {name: lazy.fetched(each).detach() for name, each in (*model.named_parameters(), *model.named_buffers())}


def assert_same_distribution(got, build):
    torch.manual_seed(1)
    one, other = values(build()), values(build())
    assert got.keys() == one.keys()
    for name, expected in one.items():
        if torch.equal(expected, other[name]):
            assert torch.equal(got[name], expected), name
            continue
        assert torch.equal((got[name] == 0).all(-1), (expected == 0).all(-1)), name  # padding rows
        a, b = got[name].flatten().sort().values, expected.flatten().sort().values
        distance = (torch.searchsorted(b, a) - torch.arange(len(a))).abs().max() / len(a)
        assert distance < 4 / len(a) ** 0.5, name  # Kolmogorov and Smirnov's test


def layers():
    return nn.Sequential(
        nn.Embedding(50, 32, padding_idx=3),
        nn.Conv2d(8, 16, 3),
        nn.BatchNorm2d(16),
        nn.LSTM(16, 16),
        nn.PReLU(),
        nn.MultiheadAttention(32, 2),
        nn.Transformer(32, 2, 1, 1, 64, batch_first=True),
    )


def hugging_face(kind, head, **sizes):
    transformers = pytest.importorskip("transformers")
    sizes |= {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2, "vocab_size": 64}
    return getattr(transformers, kind + head)(getattr(transformers, f"{kind}Config")(**sizes))


def gpt2():
    return hugging_face("GPT2", "LMHeadModel", n_positions=16, bos_token_id=0, eos_token_id=0)


def llama():
    return hugging_face("Llama", "ForCausalLM", intermediate_size=48)


def bert():
    return hugging_face("Bert", "ForMaskedLM", intermediate_size=48, max_position_embeddings=16)


def lora(**options):
    peft = pytest.importorskip("peft")
    return peft.get_peft_model(llama(), peft.LoraConfig(r=16, target_modules=["q_proj", "up_proj"], **options))


def vit():
    timm = pytest.importorskip("timm")
    return timm.models.VisionTransformer(16, 4, num_classes=10, embed_dim=32, depth=2, num_heads=2, init_values=0.1)


class Nano(nn.Module):
    def __init__(self, body=None):
        super().__init__()
        self.embed, self.body, self.head = nn.Embedding(64, 32), body or nn.Linear(32, 32), nn.Linear(32, 64)
        self.embed.weight = self.head.weight
        self.apply(self._init_weights)

    def _init_weights(self, module):
        if isinstance(module, nn.Linear | nn.Embedding):
            nn.init.trunc_normal_(module.weight, std=0.01, a=-0.02, b=0.02)
        if isinstance(module, nn.Linear):
            module.bias.data.zero_()


class Tied(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.head = nn.Embedding(64, 32), nn.Linear(32, 64)
        self.head.weight = self.embed.weight


class Replacing(nn.Module):
    def __init__(self):
        super().__init__()
        self.reset_parameters()

    def reset_parameters(self):
        self.weight = nn.Parameter(torch.randn(32, 32))
        self.register_buffer("mask", torch.ones(4, 4).tril().bool(), persistent=False)
        self.steps = torch.arange(4)


class Holder(ModelDesc):
    def __init__(self, inner):
        super().__init__()
        self.inner = inner


def wrap(module):
    return ModelDesc.wrap(module, lambda module, x: module(x), torch.optim.Adam)


MODELS = {each.__name__: each for each in (layers, gpt2, llama, bert, lora, vit, Nano, Tied, Replacing)}
MODELS["gaussian_lora"] = lambda: lora(init_lora_weights="gaussian")
MODELS["random_lora"] = lambda: lora(init_lora_weights=False)


@pytest.mark.parametrize("name", MODELS)
@pytest.mark.parametrize("describe", [wrap, Holder])
def test_the_distribution_is_that_of_a_build_on_the_cpu(name, describe):
    MODELS[name]()  # so that nothing is imported under the meta device
    model = describe(on_meta(MODELS[name]))
    parameters = list(model.parameters())
    assert_same_distribution(filled(model), lambda: describe(MODELS[name]()))
    assert all(a is b for a, b in zip(model.parameters(), parameters, strict=True))


@pytest.mark.parametrize("build", [layers, gpt2, lora, vit, Nano])
def test_the_values_depend_only_on_the_seed(build):
    expected = filled(on_meta(build))
    provided = list(expected)[1::2]
    got = filled(on_meta(build), sharded=True, provided=provided)
    assert all(torch.equal(got[name], expected[name]) for name in expected if name not in provided)
    first = next(iter(expected))
    assert not torch.equal(filled(on_meta(build), seed=1)[first], expected[first])


def test_the_global_generators_are_left_alone():
    def draws(between):
        random.seed(0), np.random.seed(0), torch.manual_seed(0)
        between()
        return random.random(), np.random.rand(), torch.rand(()).item()

    assert draws(lambda: filled(on_meta(layers))) == draws(lambda: None)


def test_provided_weights_are_not_touched_but_other_buffers_are_filled():
    model = wrap(on_meta(llama))
    got = start(model, provided=model.state_dict().keys(), sharded=True)
    got.check()
    assert not any(parameter.source.uses for parameter in model.parameters())
    assert torch.equal(model.model.rotary_emb.inv_freq, llama().model.rotary_emb.inv_freq)


def test_real_tensors_keep_their_values():
    body = nn.Linear(32, 32)
    model = on_meta(lambda: Nano(body))
    nn.init.ones_(body.weight), nn.init.ones_(body.bias)
    got = filled(model)
    assert got["body.weight"].eq(1).all() and got["body.bias"].eq(1).all() and got["head.bias"].eq(0).all()
    assert not MetaModel(model)


def test_a_new_head_on_a_real_model_starts_as_on_the_cpu():
    model = llama()
    before = {name: value.clone() for name, value in values(model.model).items()}
    model.lm_head = nn.Linear(32, 64, device="meta")
    filled(model)
    assert_same_distribution(values(model.lm_head), lambda: nn.Linear(32, 64))
    torch.testing.assert_close(values(model.model), before, rtol=0, atol=0)


class Bare(nn.Module):
    def __init__(self):
        super().__init__()
        self.scale, self.half_done = nn.Parameter(torch.randn(4)), nn.Parameter(torch.ones(4))
        self.register_buffer("mask", torch.ones(4, 4, dtype=torch.bool))
        self.register_buffer("count", torch.tensor(0))
        self.table = torch.arange(4)

    def reset_parameters(self):
        self.half_done[:2] = 0
        self.mask.tril_()


def test_what_nothing_fills_is_refused_until_it_is_loaded():
    model = on_meta(Bare)
    meta = start(model)
    with pytest.raises(ValueError, match=r"scale, half_done, mask, count, table: .*reset_parameters.*SmartInit.*cpu"):
        meta.check()
    model.load_state_dict(Bare().state_dict())
    with pytest.raises(ValueError, match="\ntable: "):
        meta.check()
    model.table = torch.arange(4)
    meta.check()


def test_meta_tensors_in_containers_are_refused():
    model = nn.Linear(2, 2)
    model.masks = [torch.ones(2, device="meta")]
    with pytest.raises(ValueError, match=r"masks: .*container"):
        filled(model)


def test_parameters_that_would_stop_sharing_memory_are_refused():
    model = on_meta(Tied)
    model.head.weight = nn.Parameter(model.embed.weight)
    with pytest.raises(ValueError, match=r"head\.weight: they share memory"):
        filled(model, provided=model.state_dict().keys())


class Zeroed(nn.Module):
    def __init__(self):
        super().__init__()
        self.body, self.head = nn.Linear(4, 4), nn.Linear(4, 4)
        nn.init.zeros_(self.head.weight)


class ZeroedData(nn.Module):
    def __init__(self):
        super().__init__()
        self.body, self.head = nn.Linear(4, 4), nn.Linear(4, 4, bias=False)
        self.head.weight.data.zero_()


class Orthogonal(nn.Module):
    def __init__(self):
        super().__init__()
        self.body, self.head = nn.Linear(4, 4), nn.Linear(4, 4, bias=False)
        nn.init.orthogonal_(self.head.weight)


def rescaled(model, name):
    nn.init.normal_(model.get_parameter(name), std=5)
    return model, name


@pytest.mark.parametrize(
    "build",
    [
        lambda: (Zeroed(), "head.weight"),
        lambda: (ZeroedData(), "head.weight"),
        lambda: (Orthogonal(), "head.weight"),
        lambda: rescaled(Tied(), "embed.weight"),
        lambda: rescaled(Nano(), "body.weight"),
        lambda: rescaled(llama(), "lm_head.weight"),
    ],
)
def test_initialisation_that_cannot_be_replayed_is_refused_unless_provided(build):
    model, name = on_meta(build)
    with pytest.raises(ValueError, match=f"\n{name}: .*Move that code into a reset_parameters"):
        filled(model)
    filled(on_meta(build)[0], provided=[name])


def test_the_fix_that_is_named_works():
    class Fixed(Nano):
        def __init__(self):
            super().__init__()
            self.reset_parameters()

        def reset_parameters(self):
            nn.init.normal_(self.body.weight, std=5)

    assert_same_distribution(filled(on_meta(Fixed)), Fixed)


@pytest.mark.parametrize("options", [{"init_lora_weights": "olora"}, {"use_dora": True}])
def test_adapters_that_start_from_the_weights_are_refused(options):
    with pytest.raises(ValueError, match=r"lora_A.*init_lora_weights=True"):
        filled(lora(**options).to("meta"))
