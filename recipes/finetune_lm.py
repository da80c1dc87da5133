#!/usr/bin/env python
"""Fine-tune a Hugging Face causal language model on a text file, into model/ under --logdir. Run it again to resume."""

import argparse
import contextlib
import functools
import itertools
import math
import os
import re
import subprocess
import sys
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
TRAINERS: dict[str, Any] = {"sync": tf.SyncMultiGPUTrainer, "sharded": tf.SyncMultiGPUTrainerSharded}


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


def check_causal(net: Any) -> None:
    """Refuse an encoder such as BERT, which transformers also loads, and which would read the answers."""
    was_training = net.training
    with torch.no_grad():
        one, other = net.eval()(input_ids=torch.tensor([[5, 6], [5, 7]], device=net.device)).logits[:, 0]
    net.train(was_training)
    if not torch.allclose(one, other, rtol=1e-3, atol=1e-3):
        name = net.name_or_path
        raise ValueError(f"{name} sees the tokens that it should predict. Give --model a causal one, such as GPT-2.")


def load(name: str, length: int, on_meta: bool = False) -> tuple[Any, Any]:
    """Return the causal model `name` and its tokenizer, after checking that it takes `length` tokens.

    With `on_meta`, the model has only the shapes of its weights, and so cannot yet be checked for being causal.
    """
    os.environ.setdefault("USE_HUB_KERNELS", "0")  # On a GPU, transformers would download code for some layers.
    transformers = tf.import_extra("transformers", "transformers")
    try:
        if on_meta:
            with torch.device("meta"):
                net = transformers.AutoModelForCausalLM.from_config(transformers.AutoConfig.from_pretrained(name))
            with contextlib.suppress(OSError):  # Not every model has this file.
                net.generation_config = transformers.GenerationConfig.from_pretrained(name)
        else:
            net = transformers.AutoModelForCausalLM.from_pretrained(name)
        if hasattr(net, "peft_config"):  # It would be frozen, and --lora would replace it.
            raise ValueError("It is an adapter. Make a model of it with peft's merge_and_unload.")
        tokenizer = transformers.AutoTokenizer.from_pretrained(name)
        if not tokenizer("a", add_special_tokens=False)["input_ids"]:
            raise ValueError("It has no tokenizer files.")
    except (OSError, ValueError) as error:
        raise ValueError(
            f"Cannot load {name}. Give --model the name of a causal language model on the Hugging Face Hub, "
            f"or a folder that save_pretrained wrote a model and its tokenizer to. The cause: {error!s:.400}"
        ) from None
    if not on_meta:
        check_causal(net)
    if length > (most := getattr(net.config, "max_position_embeddings", None) or length):
        raise ValueError(f"{name} takes at most {most} tokens. Use --length {most}.")
    return net.float(), tokenizer  # Half precision loses small updates.


def local_folder(name: str) -> Path:
    """Return the folder that has the weights of the model `name`, which are downloaded if need be."""
    if (folder := Path(name)).is_dir():
        return folder
    hub = tf.import_extra("huggingface_hub", "transformers")
    for weights in ("model*.safetensors*", "pytorch_model*.bin*"):  # Many models have both, and one is enough.
        folder = Path(hub.snapshot_download(name, allow_patterns=["config.json", weights]))
        if any(folder.glob(weights)):
            break
    return folder


def add_lora(net: Any, rank: int) -> Any:
    """Return `net`, frozen, with adapters on the layers that peft chooses for its kind, or else on all linear ones."""
    peft = tf.import_extra("peft", "peft")
    is_known = net.config.model_type in peft.utils.TRANSFORMERS_MODELS_TO_LORA_TARGET_MODULES_MAPPING
    config = peft.LoraConfig(
        task_type="CAUSAL_LM",
        r=rank,
        lora_alpha=2 * rank,
        target_modules=None if is_known else "all-linear",
        fan_in_fan_out=any(type(layer).__name__ == "Conv1D" for layer in net.modules()),  # GPT-2's are transposed.
    )
    if os.path.isdir(net.name_or_path):  # The adapter names its base model, and may be loaded from anywhere.
        net.name_or_path = os.path.abspath(net.name_or_path)
    # This leaves the adapters on the meta device, where the launch fills them alike under either trainer.
    net = peft.get_peft_model(net, config, low_cpu_mem_usage=True)
    return net.train()  # Frozen parts would otherwise stay in eval mode, without their dropout.


def get_config(
    args: argparse.Namespace, net: Any, pieces: list[np.ndarray], weights: Path | None = None, has_lora: bool = False
) -> tf.TrainConfig:
    """Return the config that trains `net` on `pieces`, and validates it on those that are held out.

    A `net` on the meta device gets its values from the folder `weights`.
    """
    training, held = hold_out(pieces, args.held_out)
    logger.info("%d tokens are for training, and %d are held out.", predicted_tokens(training), predicted_tokens(held))

    def batches(pieces: list[np.ndarray], size: int, shuffle: bool) -> tf.DataFlow:
        return tf.BatchData(tf.DataFromList([[p] for p in pieces], shuffle), size, remainder=True, use_list=True)

    flow = batches(training, args.batch, shuffle=True)
    validation = batches(held, math.ceil(args.batch / args.towers), shuffle=False)
    steps = getattr(args, "steps", None) or args.epochs * len(flow)
    warm_up = steps // 20 + 1
    schedule = [(0, args.lr / (warm_up + 1)), (warm_up, args.lr), (steps + 1, 0.0)]
    optimizer = functools.partial(torch.optim.AdamW, lr=args.lr)
    # Sharded weights are fetched a tensor at a time when a callback runs the model.
    checks = [tf.CallbackFactory(before_train=lambda _: check_causal(net))] if weights else []
    every = getattr(args, "every", None)
    return tf.AutoResumeTrainConfig(
        model=tf.ModelDesc.wrap(net, next_token_loss, optimizer, batch_weight=predicted_tokens),
        dataflow=flow,
        split_batch=True,
        callbacks=[
            tf.PeriodicTrigger(tf.ModelSaver(1, None, trained_only=has_lora), every or 500, every_k_epochs=1),
            tf.ScheduledHyperParamSetter("learning_rate", schedule, interp="linear", step_based=True),
            *checks,
            tf.GradientNormTracker(),
            tf.MergeAllSummaries(every or 0),
            tf.PeriodicTrigger(
                tf.DataParallelInferenceRunner(validation, [Perplexity()]), every, every_k_epochs=1, before_train=True
            ),
        ],
        session_init=tf.SmartInit(weights),
        max_steps=steps,
        seed=args.seed,
        precision=args.precision,
        clip_grad_norm=1.0,
    )


def save_result(net: Any, tokenizer: Any, logdir: Path, has_lora: bool) -> None:
    """Write model/ in `logdir`. After a sharded run, `net` has no weights, so they come from the newest checkpoint."""
    result = logdir / "model"
    if has_lora:
        net.save_pretrained(result, state_dict=tf.read_weights(logdir), save_embedding_layers=False)
    elif net.device.type != "meta":
        net.save_pretrained(result)
    elif status := subprocess.call([sys.executable, "-m", "towerflow", "export", "--", logdir, result]):
        raise SystemExit(status)  # The command has said why.
    tokenizer.save_pretrained(result)
    logger.info("The %s and its tokenizer are in %s.", "adapter" if has_lora else "model", result)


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
    add("--lr", type=float, default=5e-5, help="the peak learning rate (default: 5e-5, or 1e-3 with --lora)")
    either = parser.add_mutually_exclusive_group().add_argument
    either("--epochs", type=int, default=3, help="the schedule scales with it (default: 3)")
    either("--steps", type=positive, help="train for this many steps instead of --epochs")
    add("--every", type=positive, metavar="STEPS", help="log, validate and save this often, and after each epoch")
    add("--precision", choices=("fp32", "bf16", "fp16"), default="fp32", help="default: fp32")
    add("--lora", type=positive, nargs="?", const=8, metavar="RANK", help="train only adapters (default rank: 8)")
    add("--trainer", choices=TRAINERS, default="sync", help="sharded splits the model over the devices (default: sync)")
    add("--towers", type=int, default=2, help="default: 2")
    add("--devices", type=positive, help="default: all GPUs, or else all cores, and at most one for each tower")
    add("--logdir", type=Path, help="default: a folder under train_log/ that is named for the settings")
    add("--seed", type=int, default=0, help="default: 0")
    if parser.parse_args(argv).lora:
        parser.set_defaults(lr=1e-3)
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
        unnamed = ("data", "devices", "every", "logdir", "trainer")
        settings = {name: value for name, value in vars(args).items() if name not in unnamed and value is not None}
        run = zlib.crc32(repr((settings, texts)).encode())  # Other text or settings make another run.
        logger.set_logger_dir(args.logdir or f"train_log/{Path(args.model).name}-{args.data.stem}-{run:08x}")
        torch.manual_seed(args.seed)
        is_sharded, has_lora = args.trainer == "sharded", bool(args.lora)
        net, tokenizer = load(args.model, args.length, on_meta=is_sharded)
        net = add_lora(net, args.lora) if has_lora else net
        pieces = cut_into_pieces(texts, tokenizer, args.length)
        config = get_config(args, net, pieces, local_folder(args.model) if is_sharded else None, has_lora)
        tf.launch_train_with_config(config, TRAINERS[args.trainer](args.towers, devices=args.devices))
    except (ImportError, OSError, ValueError, tf.CheckpointError) as error:
        raise SystemExit(f"error: {error}") from None
    save_result(net, tokenizer, Path(str(logger.get_logger_dir())), has_lora)


if __name__ == "__main__":
    main()
