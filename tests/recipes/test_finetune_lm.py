import math
import random
import shutil
import sys
from pathlib import Path

import pytest
import torch

import finetune_lm
import towerflow as tf
from tests.support.kit import stats_in

WORDS = ["<end>", "a", *(f"w{number}" for number in range(20))]
TEXT = "Café “au lait”\nfor two\n\n\nThe end\n"


def write_tokenizer(folder):
    import tokenizers
    import transformers  # here, as it takes seconds

    core = tokenizers.Tokenizer(tokenizers.models.WordLevel({word: n for n, word in enumerate(WORDS)}, "a"))
    core.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=core, eos_token="<end>")
    tokenizer.save_pretrained(folder)
    return tokenizer


def write_gpt2(folder):
    import transformers

    sizes = {"n_positions": 12, "n_embd": 32, "n_layer": 1, "n_head": 2, "bos_token_id": 0, "eos_token_id": 0}
    transformers.GPT2LMHeadModel(transformers.GPT2Config(vocab_size=len(WORDS), **sizes)).save_pretrained(folder)
    return write_tokenizer(folder)


def plain_loss(net, pieces):
    rows = [torch.tensor([piece.tolist()]) for piece in pieces]
    total = sum(net(input_ids=row, labels=row).loss.item() * (row.numel() - 1) for row in rows)
    return total / sum(row.numel() - 1 for row in rows)


def test_help(capsys):
    with pytest.raises(SystemExit, match="0"):
        finetune_lm.main(["--help"])
    assert "--logdir" in capsys.readouterr().out


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-be", "cp1252"])
@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
def test_the_text_is_the_same_however_it_was_saved(encoding, newline):
    path = Path("text.txt")
    path.write_text(TEXT, encoding, newline=newline)
    assert finetune_lm.read_texts(path, by_line=False) == ["Café “au lait”\nfor two", "The end"]
    assert finetune_lm.read_texts(path, by_line=True) == ["Café “au lait”", "for two", "The end"]


def test_the_text_is_not_altered():
    code = "  def f():  \n\treturn 'Cafe\u0301\u00a0\u2028\x0c\ufb01'\u200b"
    Path("text.txt").write_text(f"{code}\n \t\n    end\n", "utf-8")
    assert finetune_lm.read_texts(Path("text.txt"), by_line=False) == [code, "    end"]
    assert finetune_lm.read_texts(Path("text.txt"), by_line=True) == [*code.split("\n"), "    end"]


@pytest.mark.parametrize(
    ("content", "flags", "fix"),
    [
        (b"text", "", "pip install transformers"),
        (b" \r\n", "", "is empty"),
        (b"PK\3\4\x14\0\6 and the rest of an archive", "", "save it as a .txt file"),
        (b"text", "--held-out 10", "between 0 and 1"),
        (b"text", "--batch 1", "Lower --towers"),
        (b"text", "--data nowhere", "the path of a text file"),
    ],
)
def test_an_error_names_the_fix(content, flags, fix, monkeypatch, capsys):
    monkeypatch.setitem(sys.modules, "transformers", None)
    Path("text.txt").write_bytes(content)
    with pytest.raises(SystemExit) as stop:
        finetune_lm.main(["--data", "text.txt", *flags.split()])
    assert fix in f"{stop.value}{capsys.readouterr().err}"


@pytest.mark.slow
def test_the_loss_falls_and_is_the_mean_over_the_held_out_tokens():
    import transformers

    tokenizer = write_gpt2("tiny")
    rng = random.Random(0)
    lines = [WORDS[rng.randrange(2, len(WORDS)) :] for _ in range(120)]  # counting up, from anywhere
    texts = [" ".join(line) for line in lines]
    Path("text.txt").write_text("\r\n".join(texts), "utf-16")
    flags = ["--data", "text.txt", "--model", "tiny", "--lines", "--lr", "0.01", "--devices", "1", "--logdir", "log"]
    with pytest.raises(SystemExit, match="Use --length 12"):
        finetune_lm.main(flags)
    for epochs in "12":
        finetune_lm.main([*flags, "--length", "12", "--batch", "4", "--epochs", epochs])

    pieces = finetune_lm.cut_into_pieces(texts, tokenizer, 12)
    assert [WORDS[n] for piece in pieces for n in piece[1:]] == [word for line in lines for word in (*line, "<end>")]
    training, held = finetune_lm.hold_out(pieces, 0.1)
    assert sorted(map(id, training + held)) == sorted(map(id, pieces))

    load = transformers.AutoModelForCausalLM.from_pretrained
    before, _, after = (row for row in stats_in("log") if "val-loss" in row)
    assert before["val-loss"] == pytest.approx(plain_loss(load("tiny"), held), rel=1e-5)
    assert after["val-loss"] == pytest.approx(plain_loss(load("log/model"), held), rel=1e-5)
    assert after["val-perplexity"] == pytest.approx(math.exp(after["val-loss"]))
    assert after["val-loss"] < before["val-loss"] / 3
    assert transformers.AutoTokenizer.from_pretrained("log/model").encode("w3", add_special_tokens=False) == [5]

    finetune_lm.main([*flags, "--length", "12", "--steps", "5", "--every", "2", "--logdir", "by-steps"])
    assert [(row["global_step"], "grad_norm" in row) for row in stats_in("by-steps") if "val-loss" in row] == [
        (0, False),
        (2, True),
        (4, True),
        (5, True),
    ]


@pytest.mark.slow
@pytest.mark.parametrize("lora", ["", "--lora"], ids=["whole", "lora"])
def test_both_trainers_reach_the_same_loss_and_leave_a_folder_that_gives_it(lora):
    import peft
    import transformers

    texts = [" ".join(WORDS[first:]) for first in range(2, len(WORDS))]
    Path("text.txt").write_text("\n\n".join(texts))
    _, held = finetune_lm.hold_out(finetune_lm.cut_into_pieces(texts, write_gpt2("tiny"), 12), 0.1)
    flags = f"--data text.txt --model tiny --length 12 --lr 0.01 --epochs 1 --devices 1 {lora}".split()
    for trainer in finetune_lm.TRAINERS:
        finetune_lm.main([*flags, "--trainer", trainer, "--logdir", trainer])
    before, after = (row["val-loss"] for row in stats_in("sync"))
    assert [row["val-loss"] for row in stats_in("sharded")] == pytest.approx([before, after], rel=1e-5)
    assert after < before - 0.01

    if lora:
        assert all("lora_" in name for name in tf.read_weights("sharded"))
        with pytest.raises(ValueError, match="merge_and_unload"):
            finetune_lm.load("sync/model", 12)
        shutil.rmtree("sharded/model")  # a run that has finished writes it again
        finetune_lm.main([*flags, "--trainer", "sharded", "--logdir", "sharded"])
    kind = peft.AutoPeftModelForCausalLM if lora else transformers.AutoModelForCausalLM
    for folder in ("sync/model", "sharded/model"):
        assert plain_loss(kind.from_pretrained(folder), held) == pytest.approx(after, rel=1e-5)
        assert transformers.AutoTokenizer.from_pretrained(folder).encode("w3", add_special_tokens=False) == [5]


@pytest.mark.parametrize(("flags", "is_same"), [("", True), ("--trainer sharded", True), ("--lora --lr 5e-5", False)])
def test_the_default_log_folder_keeps_its_released_name(flags, is_same, monkeypatch):
    monkeypatch.setitem(sys.modules, "transformers", None)
    Path("text.txt").write_text("text")
    with pytest.raises(SystemExit, match="pip install transformers"):
        finetune_lm.main(["--data", "text.txt", *flags.split()])
    assert Path("train_log/distilgpt2-text-d347b4c2").is_dir() == is_same


@pytest.mark.parametrize(
    ("flags", "rank", "rate"), [("", None, 5e-5), ("--lora", 8, 1e-3), ("--lr 5e-5 --lora 4", 4, 5e-5)]
)
def test_adapters_have_a_higher_default_rate(flags, rank, rate):
    args = finetune_lm.parse_arguments(["--data", __file__, *flags.split()])
    assert (args.lora, args.lr) == (rank, rate)


@pytest.mark.slow
def test_a_model_that_sees_ahead_is_refused():
    import transformers

    write_tokenizer("bert")
    sizes = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1, "intermediate_size": 8}
    config = transformers.BertConfig(vocab_size=len(WORDS), initializer_range=0.5, **sizes)
    transformers.BertForMaskedLM(config).save_pretrained("bert")
    with pytest.raises(ValueError, match="a causal one"):
        finetune_lm.load("bert", 8)
    Path("text.txt").write_text("a w1\n\n" * 4)
    with pytest.raises(SystemExit, match="a causal one"):
        finetune_lm.main(["--data", "text.txt", "--model", "bert", "--trainer", "sharded", "--devices", "1"])
