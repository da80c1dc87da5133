import json
import math
from pathlib import Path

import numpy as np
import pyarrow.parquet
import pytest
import torch

import pretrain_gpt
import towerflow as tf
from tests.support.kit import assert_same_bits, stats_in

SMALL = "--layers 1 --heads 2 --width 32 --context 16 --batch 8 --save-every 20 --sample 12 --devices 1 --lr 0.01"
SENTENCE = "the quick brown fox jumps over the lazy dog.\n"


def run(flags, logdir="log"):
    pretrain_gpt.main([*SMALL.split(), "--logdir", logdir, *flags.split()])
    return stats_in(logdir)[-1]


@pytest.fixture(autouse=True)
def data():
    Path("a.txt").write_text(SENTENCE * 60, "utf-8-sig", newline="\r\n")
    Path("a.jsonl").write_text("".join(json.dumps({"text": SENTENCE[:n]}) + "\n" for n in range(3, 40)))
    pyarrow.parquet.write_table(pyarrow.table({"text": [SENTENCE.upper()] * 9}), "a.parquet")
    np.uint16(np.arange(2000) % 50).tofile("a.bin")


@pytest.mark.parametrize("trainer", ["sync", "sharded", "async", "averaging", "shared-gradients", "simple"])
def test_it_learns_a_text_under_any_trainer_and_logs_samples(trainer, capsys):
    stats = run(f"--data a.txt --steps 60 --trainer {trainer}")
    left = 0.95 if trainer == "shared-gradients" else 0.6  # which sends few of its changes in so few steps
    assert stats["global_step"] == 60 and stats["validation_loss"] < left * math.log(len({*SENTENCE}))
    assert capsys.readouterr().out.count("A sample at step") == 3


def test_token_files():
    assert run("--data a.bin --validation a.bin --vocabulary 50 --steps 65")["validation_loss"] < 1
    assert [stats["global_step"] for stats in stats_in("log")] == [20, 40, 60, 65]
    with pytest.raises(tf.TowerError, match="has the id 49, but the vocabulary has 40"):
        run("--data a.bin --vocabulary 40", "other")


@pytest.mark.slow
def test_a_packed_mixture_resumes_on_other_devices(monkeypatch):
    flags = "--data a.txt a.jsonl a.parquet --weights 1 2 1 --validation a.jsonl --steps 60"
    run(flags, "whole")
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr(pretrain_gpt.LogSample, "_trigger", lambda self: 1 / 0)
        run(flags)
    run(f"{flags} --devices 2")
    assert_same_bits(dict(tf.read_weights("log")), dict(tf.read_weights("whole")))
    with pytest.raises(SystemExit, match=r"the mixture was 0\.25:0\.5:0\.25"):
        run(flags.replace("1 2 1", "1 1 1"))


def test_resuming_with_other_heads_or_characters_is_refused():
    run("--data a.txt --steps 20")
    Path("b.txt").write_text(SENTENCE.replace(".", "~") * 60)
    for flags, what in {"--data a.txt --heads 4": "heads", "--data b.txt": "tokens"}.items():
        with pytest.raises(SystemExit, match=f"has other {what}"):
            run(f"{flags} --steps 40")


def test_a_token_sees_neither_its_future_nor_another_document():
    model = pretrain_gpt.GPT(9, pretrain_gpt.parse_arguments(["--data", "a.jsonl"]), has_documents=True)
    packed = model.logits(torch.tensor([[1, 2, 3, 4, 5, 6]]), torch.tensor([[0, 1, 0, 1, 2, 3]]))
    model.has_documents = False
    torch.testing.assert_close(packed[:, 2:5], model.logits(torch.tensor([[3, 4, 5]]), torch.tensor([[0, 1, 2]])))


@pytest.mark.parametrize(
    ("flags", "fix"),
    [
        ("--data a.txt a.jsonl", "give --weights"),
        ("--data a.bin", "need the --tokenizer"),
        ("--data memory://me:hunter2@x/a.csv?Signature=hunter2/3", "error: a.csv does not end in"),
        ("--data memory://x/absent*.txt", "No file matches absent*.txt"),
        ("--data memory://x/absent.txt", "No file matches absent.txt"),
        ("--data folder", "does not end in"),
        ("--data a.parquet --column body", "no column 'body'"),
        ("--data a.txt --context 999", "too short"),
    ],
)
def test_a_bad_flag_names_the_fix(flags, fix, capsys):
    with pytest.raises(SystemExit) as stop:
        run(flags)
    assert fix in f"{stop.value}{capsys.readouterr().err}"
