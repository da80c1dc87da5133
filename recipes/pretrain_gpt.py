#!/usr/bin/env python
"""Train a small GPT from scratch on text, token files, documents, or a mixture of them. Run it again to resume."""

import argparse
import glob
import math
import os
import re
import zlib
from pathlib import Path
from typing import Any

import fsspec
import numpy as np
import torch
import torch.nn.functional as F
from torch import nn

import image_utils as utils
import towerflow as tf
from towerflow import logger

TRAINERS = {**utils.TRAINERS, "sharded": tf.SyncMultiGPUTrainerSharded}
KINDS = {
    "text": r"\.(txt|md)",
    "tokens": r"\.(bin|npy)",
    "parquet": r"\.parquet",
    "lines": r"\.(jsonl?|ndjson)(\.\w+)?",
}
HELD_OUT = 0.1  # This is the end of each text file.
END_OF_DOCUMENT = b"\xff"  # UTF-8 never has this byte.


class Block(nn.Module):
    """Causal self-attention and an MLP, each after a layer norm and with no biases."""

    def __init__(self, width: int, heads: int) -> None:
        super().__init__()
        self.heads = heads
        self.attention_norm, self.mlp_norm = nn.LayerNorm(width, bias=False), nn.LayerNorm(width, bias=False)
        self.query_key_value = nn.Linear(width, 3 * width, bias=False)
        self.attention_out = nn.Linear(width, width, bias=False)
        self.mlp_in, self.mlp_out = nn.Linear(width, 4 * width, bias=False), nn.Linear(4 * width, width, bias=False)

    def forward(self, x: torch.Tensor, mask: torch.Tensor | None) -> torch.Tensor:
        parts = self.query_key_value(self.attention_norm(x)).unflatten(-1, (3, self.heads, -1)).permute(2, 0, 3, 1, 4)
        attended = F.scaled_dot_product_attention(parts[0], parts[1], parts[2], mask, is_causal=mask is None)
        x = x + self.attention_out(attended.transpose(1, 2).flatten(2))
        return x + self.mlp_out(F.gelu(self.mlp_in(self.mlp_norm(x))))


class GPT(tf.ModelDesc):
    """A decoder with learned positions. With `has_documents`, a token attends only to its own document."""

    def __init__(self, vocabulary: int, args: argparse.Namespace, has_documents: bool) -> None:
        super().__init__()
        self.tokens, self.positions = nn.Embedding(vocabulary, args.width), nn.Embedding(args.context, args.width)
        self.blocks = nn.ModuleList(Block(args.width, args.heads) for _ in range(args.layers))
        self.norm = nn.LayerNorm(args.width, bias=False)
        self.rate, self.has_documents = args.lr, has_documents
        for name, weight in self.named_parameters():
            if weight.ndim == 2:  # What adds to the residual stream starts smaller in a deeper model.
                nn.init.normal_(weight, std=0.02 / (math.sqrt(2 * args.layers) if "_out" in name else 1))

    def logits(self, inputs: torch.Tensor, positions: torch.Tensor) -> torch.Tensor:
        """Return the scores of the next token at each place. The output layer is the embedding."""
        x, mask = self.tokens(inputs) + self.positions(positions), None
        if self.has_documents:
            document = (positions == 0).cumsum(1)
            mask = (document[:, None, :, None] == document[:, None, None, :]).tril()
        for block in self.blocks:
            x = block(x, mask)
        return F.linear(self.norm(x), self.tokens.weight)

    def forward(self, inputs: torch.Tensor, targets: torch.Tensor, positions: torch.Tensor) -> torch.Tensor:
        return F.cross_entropy(self.logits(inputs, positions).flatten(0, 1), targets.flatten())

    def optimizer(self) -> torch.optim.Optimizer:
        matrices, gains = ([p for p in self.parameters() if p.ndim == ndim] for ndim in (2, 1))
        groups = [{"params": matrices, "weight_decay": 0.1}, {"params": gains, "weight_decay": 0.0}]
        return torch.optim.AdamW(groups, self.rate, betas=(0.9, 0.99))


class Bytes:
    """A tokenizer with a token for each of the `known` bytes of UTF-8 text, which are characters in English."""

    def __init__(self, known: bytes) -> None:
        self.known, self.size, self.end = known, len(known), [known.find(END_OF_DOCUMENT)]
        self._table = bytes.maketrans(known, bytes(range(len(known))))

    def encode(self, text: str) -> np.ndarray:
        """Return the tokens of `text`."""
        return np.frombuffer(text.encode(errors="replace").translate(self._table), np.uint8)

    def decode(self, tokens: list[int]) -> str:
        """Return the text of `tokens`."""
        return bytes(self.known[token] for token in tokens).replace(END_OF_DOCUMENT, b"\n\n").decode(errors="replace")


class Pretrained:
    """The Hugging Face tokenizer `name`."""

    def __init__(self, name: str) -> None:
        self._own = tf.import_extra("transformers", "transformers").AutoTokenizer.from_pretrained(name)
        self.size, self.end = len(self._own), [] if self._own.eos_token_id is None else [self._own.eos_token_id]

    def encode(self, text: str) -> np.ndarray:
        """Return the tokens of `text`."""
        return np.array(self._own(text, add_special_tokens=False, verbose=False)["input_ids"], np.int32)

    def decode(self, tokens: list[int]) -> str:
        """Return the text of `tokens`."""
        return self._own.decode(tokens)


class Numbers:
    """Stands in for the unknown tokenizer of token files, with `size` tokens."""

    def __init__(self, size: int) -> None:
        self.size = size

    def decode(self, tokens: list[int]) -> str:
        """Return `tokens` as numbers."""
        return " ".join(map(str, tokens))


class LogSample(tf.Callback):
    """Logs what the model writes after the tokens `prompt`. The draws are the same each time."""

    def __init__(self, tokenizer: Any, prompt: list[int], length: int) -> None:
        self.tokenizer, self.prompt, self.length = tokenizer, prompt, length

    @torch.no_grad()
    def _trigger(self) -> None:
        tokens, generator = list(self.prompt), torch.Generator().manual_seed(0)
        model: Any = self.trainer.model
        with self.trainer.whole_model():
            for _ in range(self.length):
                inputs = torch.tensor([tokens[-model.positions.num_embeddings :]], device=model.tokens.weight.device)
                logits = model.logits(inputs, torch.arange(inputs.shape[1], device=inputs.device)[None])[0, -1]
                tokens.append(int(torch.multinomial((logits.float().cpu() / 0.8).softmax(0), 1, generator=generator)))
        logger.info("A sample at step %d:\n%s", self.global_step, self.tokenizer.decode(tokens))


class SameSettings(tf.Callback):
    """Refuses to resume with other values of `settings`, which change what the weights mean but not their shapes."""

    def __init__(self, **settings: Any) -> None:
        self.settings = settings

    def state_dict(self) -> dict[str, Any]:
        return self.settings

    def load_state_dict(self, state: dict[str, Any]) -> None:
        for name in (name for name in state if state[name] != self.settings[name]):
            raise tf.CheckpointError(f"The saved run has other {name}. Change them back, or give another --logdir.")


def name_of(path: str) -> str:
    """Return the last part of `path`, without any password or signature of a URL."""
    return Path(path.partition("?")[0].rpartition("@")[2] if "://" in path else path).name


def kind_of(path: str) -> str:
    """Return the kind of data that `path` has, by its ending."""
    for kind, ending in KINDS.items():
        if re.search(rf"{ending}(\?.*)?$", path, re.IGNORECASE):
            return kind
    raise ValueError(
        f"{name_of(path)} does not end in .txt, .bin, .npy, .jsonl or .parquet. For a folder, add '/*.parquet'."
    )


def read_text(path: str) -> str:
    """Return the text of the files that a path, a glob or a URL names, with plain line endings."""
    if "://" in path:
        try:
            found = fsspec.open_local(f"simplecache::{path}")
        except (FileNotFoundError, IndexError):
            found = []
        except ImportError:
            raise
        except Exception as error:  # Its text may have the whole URL.
            raise OSError(f"{name_of(path)} cannot be read ({type(error).__name__}). Check the URL.") from None
        names = [found] if isinstance(found, str) else found
    else:
        names = [path] if os.path.exists(path) else sorted(glob.glob(os.path.expanduser(path), recursive=True))
    if not names:
        raise ValueError(f"No file matches {name_of(path)}. Check the path.")
    return re.sub(r"\r\n?", "\n", "".join(map(tf.read_text, names)))


def choose_tokenizer(args: argparse.Namespace, texts: dict[str, str]) -> Any:
    """Return the tokenizer that the flags ask for, or else one of bytes: those in the `texts`, if that is all."""
    kinds = {kind_of(path) for path in args.data + args.validation}
    if args.tokenizer:
        return Pretrained(args.tokenizer)
    if args.vocabulary or "tokens" in kinds:
        if not args.vocabulary or kinds != {"tokens"}:
            raise ValueError("Token files need the --tokenizer that made them, or --vocabulary if there is no text.")
        return Numbers(args.vocabulary)
    return Bytes(bytes(sorted(set("".join(texts.values()).encode())) if kinds == {"text"} else range(256)))


def rows_of_text(tokens: np.ndarray, context: int, shuffle: bool) -> tf.DataFlow:
    """Return the flow of `[inputs, targets, positions]` for the `tokens` of a text."""
    if not (rows := max(len(tokens) - 1, 0) // context):
        raise ValueError(f"A text is too short for a --context of {context} in each of its parts. Use a longer one.")
    inputs, targets = (
        tokens[first : first + rows * context].reshape(rows, context).astype(np.int32) for first in (0, 1)
    )
    return tf.MapData(tf.DataFromArrays(inputs, targets, shuffle=shuffle), with_positions, one_to_one=True)


def with_positions(row: list[np.ndarray]) -> list[np.ndarray]:
    """Return a row's inputs and targets, and the positions of a single document."""
    return [*row, np.arange(len(row[0]))]


def rows_of_files(path: str, args: argparse.Namespace, tokenizer: Any, shuffle: bool) -> tf.DataFlow:
    """Return the flow of `[inputs, targets, positions]` for token files, or for files of documents."""
    size, column = tokenizer.size, args.column

    def check_range(row: list[np.ndarray]) -> list[np.ndarray]:
        if (largest := max(row[0][0], row[1].max())) >= size:
            raise ValueError(f"A token file has the id {largest}, but the vocabulary has {size}. Check --dtype too.")
        return with_positions(row)

    def tokenize(row: dict[str, Any]) -> dict[str, np.ndarray]:
        if not isinstance(row.get(column, 0), str | None):
            raise ValueError(f"A document has no text in {column!r}, only {list(row)}. Check --column.")
        if not row[column]:
            return {"input_ids": np.zeros(0, np.int64)}
        return {"input_ids": np.concatenate([tokenizer.encode(row[column]), tokenizer.end]).astype(np.int64)}

    def shift(row: dict[str, np.ndarray]) -> list[np.ndarray]:
        return [row["input_ids"][:-1], row["input_ids"][1:], row["position_ids"][:-1]]

    if (kind := kind_of(path)) == "tokens":
        return tf.MapData(tf.dataset.Tokens(path, args.context, args.dtype, shuffle), check_range, one_to_one=True)
    documents = (
        tf.dataset.Parquet(path, [column], shuffle) if kind == "parquet" else tf.dataset.JsonLines(path, shuffle)
    )
    packed = tf.PackedData(tf.MapData(documents, tokenize, one_to_one=True), args.context + 1)
    return tf.MapData(packed, shift, one_to_one=True)


def get_flows(args: argparse.Namespace, texts: dict[str, str], tokenizer: Any) -> tuple[tf.DataFlow, list[tf.DataFlow]]:
    """Return the rows to train on, and those to validate on: of --validation, or else the end of each text."""
    training, validation = [], []
    for path in args.data:
        if path in texts:
            tokens = tokenizer.encode(texts[path])
            kept = len(tokens) if args.validation else int(len(tokens) * (1 - HELD_OUT))
            training.append(rows_of_text(tokens[:kept], args.context, shuffle=True))
            validation += [] if args.validation else [rows_of_text(tokens[kept:], args.context, shuffle=False)]
        else:
            training.append(rows_of_files(path, args, tokenizer, shuffle=True))
    for path in args.validation:
        if path in texts:
            validation.append(rows_of_text(tokenizer.encode(texts[path]), args.context, shuffle=False))
        else:
            validation.append(rows_of_files(path, args, tokenizer, shuffle=False))
    return tf.RandomMixData(training, args.weights) if len(training) > 1 else training[0], validation


def schedule(peak: float, steps: int) -> list[tuple[int, float]]:
    """Return points of a rate that warms up for a twentieth of the `steps`, then falls by a cosine to a tenth."""
    warm_up = max(steps // 20, 1)
    falling = sorted({round(step) for step in np.linspace(warm_up, max(steps, warm_up + 1), 21)})
    angles = (math.pi * (step - warm_up) / (falling[-1] - warm_up) for step in falling)
    rates = (peak * (0.55 + 0.45 * math.cos(angle)) for angle in angles)
    return [(0, peak / (warm_up + 1)), *zip(falling, rates, strict=True)]


def get_config(args: argparse.Namespace) -> tf.TrainConfig:
    """Return the config that the flags describe."""
    texts = {path: read_text(path) for path in args.data + args.validation if kind_of(path) == "text"}
    tokenizer = choose_tokenizer(args, texts)
    training, validation = get_flows(args, texts, tokenizer)
    has_documents = any(kind_of(path) in ("parquet", "lines") for path in args.data + args.validation)
    prompt = [0] if isinstance(tokenizer, Numbers) else [min(tokenizer.encode("\n")[0], tokenizer.size - 1)]
    callbacks: list[tf.Callback] = [
        SameSettings(heads=args.heads, tokens=tokenizer.known.hex() if isinstance(tokenizer, Bytes) else ""),
        tf.ModelSaver(max_to_keep=2),
        tf.ScheduledHyperParamSetter("learning_rate", schedule(args.lr, args.steps), interp="linear", step_based=True),
    ]
    if validation:
        batches = tf.BatchData(tf.ConcatData(validation), args.batch, remainder=True)
        callbacks.append(tf.DataParallelInferenceRunner(batches, [tf.ScalarStats("loss")]))
    if args.sample:
        callbacks.append(LogSample(tokenizer, list(map(int, prompt)), args.sample))
    torch.manual_seed(args.seed)
    return tf.AutoResumeTrainConfig(
        model=GPT(tokenizer.size, args, has_documents),
        dataflow=tf.BatchData(tf.RepeatedData(training, -1), args.batch),
        split_batch=True,
        callbacks=callbacks,
        steps_per_epoch=args.save_every,
        max_steps=args.steps,
        seed=args.seed,
        precision=args.precision,
        clip_grad_norm=1.0,
    )


def parse_arguments(argv: list[str] | None) -> argparse.Namespace:
    """Return the checked flags. The defaults are nanoGPT's for a CPU."""
    parser = argparse.ArgumentParser(description=__doc__)
    add, count = parser.add_argument, utils.positive
    add("--data", nargs="+", required=True, help="files, globs or URLs that end in .txt, .bin, .npy, .jsonl, .parquet")
    add("--weights", nargs="+", type=float, help="the share of the tokens that each of --data gets")
    add("--validation", nargs="+", default=[], help="data to validate on (default: the last tenth of each text file)")
    add("--column", default="text", help="where JSON lines and Parquet have their text (default: text)")
    add("--dtype", default="uint16", help="of raw token files (default: uint16)")
    either = parser.add_mutually_exclusive_group().add_argument
    either("--tokenizer", help="a name on the Hugging Face Hub, or a folder (default: a token for each byte)")
    either("--vocabulary", type=count, help="the number of different tokens, for token files without --tokenizer")
    for name, default in {"layers": 4, "heads": 4, "width": 128, "context": 64, "steps": 2000}.items():
        add(f"--{name}", type=count, default=default, help=f"default: {default}")
    add("--batch", type=count, default=12, help="rows in a step, over all towers (default: 12)")
    add("--lr", type=float, default=1e-3, help="the peak learning rate (default: 1e-3)")
    add("--save-every", type=count, default=250, help="steps between checkpoints, validations, samples (default: 250)")
    add("--sample", type=int, default=200, help="tokens in each logged sample, or 0 for none (default: 200)")
    add("--precision", choices=("fp32", "bf16", "fp16"), default="fp32", help="default: fp32")
    add("--trainer", choices=TRAINERS, default="sync", help="default: sync")
    add("--towers", type=count, help="default: 2")
    utils.add_run_flags(parser)
    args = parser.parse_args(argv)
    if args.trainer == "simple" and (args.towers or 1) > 1:
        parser.error("--trainer simple has one tower")
    args.towers = args.towers or (1 if args.trainer == "simple" else min(2, args.batch))
    if args.towers > args.batch:
        parser.error("--towers cannot exceed --batch")
    args.save_every = min(args.save_every, args.steps)
    if args.width % args.heads:
        parser.error("--width must be a multiple of --heads")
    if not 0 < args.lr < math.inf or args.sample < 0:
        parser.error("--lr must be above 0, and --sample at least 0")
    if len(args.weights or ()) != (len(args.data) if len(args.data) > 1 else 0):
        parser.error("give --weights a number for each of --data if there are several, and leave it out for one")
    return args


def main(argv: list[str] | None = None) -> None:
    args = parse_arguments(argv)
    settings = {name: value for name, value in vars(args).items() if name not in ("devices", "logdir", "sample")}
    try:
        logger.set_logger_dir(args.logdir or f"train_log/gpt-{zlib.crc32(repr(settings).encode()):08x}")
        trainer = TRAINERS[args.trainer](args.towers, devices=args.devices)
        tf.launch_train_with_config(get_config(args), trainer)
    except (ImportError, OSError, ValueError, tf.CheckpointError) as error:
        raise SystemExit(f"error: {error}") from None


if __name__ == "__main__":
    main()
