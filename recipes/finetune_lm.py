#!/usr/bin/env python
"""Fine-tune a Hugging Face causal language model on a text file, into model/ under --logdir. Run it again to resume."""

import argparse
import functools
import itertools
import math
import os
import re
import zlib
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch.nn.utils.rnn import pad_sequence

import towerflow as tf
from towerflow import logger

NOT_PREDICTED = -100  # transformers leaves this label out of its loss.


def read_texts(path: Path, by_line: bool) -> list[str]:
    """Return the file's lines, or its paragraphs, which blank lines divide. Only the line endings are changed."""
    lines = re.split(r"\r\n?|\n", tf.read_text(path))
    paragraphs = [list(run) for has_text, run in itertools.groupby(lines, lambda line: bool(line.strip())) if has_text]
    if not paragraphs:
        raise ValueError(f"{path} is empty. Give --data a file with text in it.")
    return [line for run in paragraphs for line in run] if by_line else ["\n".join(run) for run in paragraphs]


def cut_into_pieces(texts: list[str], tokenizer: Any, length: int) -> list[np.ndarray]:
    """Return pieces of at most `length` tokens. They overlap by one, so that every token is predicted once."""
    end = tokenizer.eos_token_id
    start = end if tokenizer.bos_token_id is None else tokenizer.bos_token_id
    pieces = []
    for ids in tokenizer(texts, add_special_tokens=False, verbose=False)["input_ids"]:
        tokens = np.array([token for token in (start, *ids, end) if token is not None], np.int32)
        pieces += [tokens[first : first + length] for first in range(0, len(tokens) - 1, length - 1)]
    return pieces


def hold_out(pieces: list[np.ndarray], fraction: float) -> tuple[list[np.ndarray], list[np.ndarray]]:
    """Return the training and validation pieces. They are the same for every --seed, so that runs can be compared."""
    held = max(round(fraction * len(pieces)), 1)
    if held >= len(pieces):
        raise ValueError("No text is left to train on. Use a longer file, or lower --length or --held-out.")
    shuffled = [pieces[index] for index in np.random.default_rng(0).permutation(len(pieces))]
    return shuffled[held:], sorted(shuffled[:held], key=len)  # Similar lengths need less padding.


def next_token_loss(net: Any, pieces: list[torch.Tensor]) -> torch.Tensor:
    """Return the mean loss over the predicted tokens. Each tower pads only to its own longest piece."""
    labels = pad_sequence(pieces, batch_first=True, padding_value=NOT_PREDICTED)
    mask = (labels != NOT_PREDICTED).long()
    return net(input_ids=labels * mask, attention_mask=mask, labels=labels, use_cache=False).loss


def predicted_tokens(pieces: Iterable[Any]) -> int:
    """Return how many tokens the model predicts in `pieces`, which is the weight of a batch."""
    return sum(len(piece) - 1 for piece in pieces)


class Perplexity(tf.ScalarStats):
    """Logs the validation loss and its exponential."""

    def __init__(self) -> None:
        super().__init__("loss")

    def _after_inference(self) -> Mapping[str, Any]:
        loss = super()._after_inference()["validation_loss"]
        if self.trainer.global_step == 0:
            logger.info("Before training, val-loss is %.5g and val-perplexity is %.5g.", loss, np.exp(loss))
        return {"val-loss": loss, "val-perplexity": np.exp(loss)}


def load(name: str, length: int) -> tuple[Any, Any]:
    """Return the causal model `name` and its tokenizer, after checking that it takes `length` tokens."""
    os.environ.setdefault("USE_HUB_KERNELS", "0")  # On a GPU, transformers would download code for some layers.
    transformers = tf.import_extra("transformers", "transformers")
    try:
        net = transformers.AutoModelForCausalLM.from_pretrained(name).float()  # Half precision loses small updates.
        tokenizer = transformers.AutoTokenizer.from_pretrained(name)
        if not tokenizer("a", add_special_tokens=False)["input_ids"]:
            raise ValueError("It has no tokenizer files.")
    except (OSError, ValueError) as error:
        raise ValueError(
            f"Cannot load {name}. Give --model the name of a causal language model on the Hugging Face Hub, "
            f"or a folder that save_pretrained wrote a model and its tokenizer to. The cause: {error!s:.400}"
        ) from None
    with torch.no_grad():  # transformers also loads encoders such as BERT, which would read the answers.
        one, other = net(input_ids=torch.tensor([[5, 6], [5, 7]])).logits[:, 0]
    if not torch.allclose(one, other, rtol=1e-3, atol=1e-3):
        raise ValueError(f"{name} sees the tokens that it should predict. Give --model a causal one, such as GPT-2.")
    if length > (most := getattr(net.config, "max_position_embeddings", None) or length):
        raise ValueError(f"{name} takes at most {most} tokens. Use --length {most}.")
    return net, tokenizer


def get_config(args: argparse.Namespace, net: Any, pieces: list[np.ndarray]) -> tf.TrainConfig:
    """Return the config that trains `net` on `pieces`, and validates it on those that are held out."""
    training, held = hold_out(pieces, args.held_out)
    logger.info("%d tokens are for training, and %d are held out.", predicted_tokens(training), predicted_tokens(held))

    def batches(pieces: list[np.ndarray], size: int, shuffle: bool) -> tf.DataFlow:
        return tf.BatchData(tf.DataFromList([[p] for p in pieces], shuffle), size, remainder=True, use_list=True)

    flow = batches(training, args.batch, shuffle=True)
    validation = batches(held, math.ceil(args.batch / args.towers), shuffle=False)
    steps = args.epochs * len(flow)
    warm_up = steps // 20 + 1
    schedule = [(0, args.lr / (warm_up + 1)), (warm_up, args.lr), (steps + 1, 0.0)]
    optimizer = functools.partial(torch.optim.AdamW, lr=args.lr)
    return tf.AutoResumeTrainConfig(
        model=tf.ModelDesc.wrap(net, next_token_loss, optimizer, batch_weight=predicted_tokens),
        dataflow=flow,
        split_batch=True,
        callbacks=[
            tf.PeriodicTrigger(tf.ModelSaver(1, None), every_k_steps=500, every_k_epochs=1),
            tf.ScheduledHyperParamSetter("learning_rate", schedule, interp="linear", step_based=True),
            tf.PeriodicTrigger(
                tf.DataParallelInferenceRunner(validation, [Perplexity()]), every_k_epochs=1, before_train=True
            ),
        ],
        max_epoch=args.epochs,
        seed=args.seed,
        precision=args.precision,
        clip_grad_norm=1.0,
    )


def positive(text: str) -> int:
    """Parse the value of a flag that takes a whole number above 0."""
    if int(text) < 1:
        raise argparse.ArgumentTypeError("must be at least 1")
    return int(text)


def parse_arguments(argv: list[str] | None) -> argparse.Namespace:
    """Return the checked flags."""
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--data", type=Path, required=True, help="a text file")
    add("--model", default="distilbert/distilgpt2", help="a name on the Hub, or a folder (default: %(default)s)")
    add("--lines", action="store_true", help="each line is a text of its own (default: each paragraph)")
    add("--length", type=int, default=128, help="longer texts are cut into pieces of this many tokens (default: 128)")
    add("--held-out", type=float, default=0.1, help="the fraction of pieces to validate on (default: 0.1)")
    add("--batch", type=int, default=8, help="pieces in a step, over all towers (default: 8)")
    add("--lr", type=float, default=5e-5, help="the peak learning rate (default: 5e-5)")
    add("--epochs", type=int, default=3, help="the schedule scales with it (default: 3)")
    add("--precision", choices=("fp32", "bf16", "fp16"), default="fp32", help="default: fp32")
    add("--towers", type=int, default=2, help="default: 2")
    add("--devices", type=positive, help="default: all GPUs, or else all cores, and at most one for each tower")
    add("--logdir", type=Path, help="default: a folder under train_log/ that is named for the settings")
    add("--seed", type=int, default=0, help="default: 0")
    args = parser.parse_args(argv)
    for name, bound in {"length": 1, "batch": 0, "lr": 0, "epochs": 0, "towers": 0}.items():
        if not bound < getattr(args, name) < math.inf:
            parser.error(f"--{name} must be above {bound}")
    if not 0 < args.held_out < 1:
        parser.error("--held-out must be between 0 and 1, such as 0.1")
    if args.towers > args.batch:
        parser.error(f"{args.towers} towers cannot share a batch of {args.batch}. Lower --towers or raise --batch.")
    if not args.data.is_file():
        parser.error(f"there is no file {args.data}. Give --data the path of a text file.")
    return args


def main(argv: list[str] | None = None) -> None:
    args = parse_arguments(argv)
    try:
        texts = read_texts(args.data, args.lines)
        settings = {name: value for name, value in vars(args).items() if name not in ("data", "devices", "logdir")}
        run = zlib.crc32(repr((settings, texts)).encode())  # Other text or settings make another run.
        logger.set_logger_dir(args.logdir or f"train_log/{Path(args.model).name}-{args.data.stem}-{run:08x}")
        torch.manual_seed(args.seed)
        net, tokenizer = load(args.model, args.length)
        config = get_config(args, net, cut_into_pieces(texts, tokenizer, args.length))
        tf.launch_train_with_config(config, tf.SyncMultiGPUTrainer(args.towers, devices=args.devices))
    except (ImportError, OSError, ValueError, tf.CheckpointError) as error:
        raise SystemExit(f"error: {error}") from None
    result = Path(str(logger.get_logger_dir()), "model")
    net.save_pretrained(result)
    tokenizer.save_pretrained(result)
    logger.info("The model and its tokenizer are in %s.", result)


if __name__ == "__main__":
    main()
