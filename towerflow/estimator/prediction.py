"""Predictions in the input's order and form. An engine's data is mapped where it is."""

import functools
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import numpy as np
import torch

from towerflow.cluster.ray import in_order
from towerflow.dataflow import datapoints
from towerflow.dataflow.sources import DataFromDataset
from towerflow.dataflow.transforms import BatchData
from towerflow.device import outputs
from towerflow.device.inputs import casts_for, tensors_on
from towerflow.estimator import rows
from towerflow.estimator.data import KV, Columns, engine_of, is_dataset, is_shard_list, is_table
from towerflow.estimator.learner import call
from towerflow.torch_utils.model_tensors import deep_copy
from towerflow.utils.nested import leaves, map_leaves

KEY = "prediction"


class _Predictor:
    """Runs a copy of a module in eval mode, in batches of `batch_size`."""

    def __init__(self, net: torch.nn.Module, batch_size: int, may_use_gpu: bool) -> None:
        self._net, self._batch_size = deep_copy(net).eval(), batch_size
        self._device = torch.device("cuda" if may_use_gpu and torch.cuda.is_available() else "cpu")
        self._net.to(self._device)
        self._casts = casts_for(net)

    @torch.no_grad()
    def on_batches(self, inputs: Iterable[Any]) -> Any:
        """Return the predictions for all the batches in `inputs`, concatenated, as arrays."""
        made = [
            outputs.fetch([KEY], {KEY: call(self._net, tensors_on(self._device, x, self._casts))})[0] for x in inputs
        ]
        if not made:
            return np.empty(0, np.float32)
        joined = (np.concatenate(parts) for parts in zip(*map(leaves, made), strict=True))
        return map_leaves(lambda _: next(joined), made[0])

    def on_shard(self, data: Any) -> Any:
        """Return the predictions for the rows of one shard."""
        shard = rows.as_shard({"x": data["x"]} if isinstance(data, Mapping) and "x" in data else data)
        starts = range(0, rows.count_rows(shard), self._batch_size)
        return self.on_batches(rows.take_rows(shard, slice(at, at + self._batch_size))["x"] for at in starts)

    def add_to_shard(self, shard: Any) -> dict[str, Any]:
        """Return `shard` with its predictions added under KEY."""
        return {**shard, KEY: self.on_shard(shard)}

    def as_column(self, shard: rows.Shard) -> np.ndarray:
        """Return the shard's predictions as one array, or raise a TypeError if the model gives several."""
        if not isinstance(column := self.on_shard(shard), np.ndarray):
            raise TypeError(f"A table's {KEY!r} column holds one tensor, but the model gave a {type(column).__name__}.")
        return column

    def add_to_block(self, columns: Columns, block: dict[str, Any]) -> dict[str, Any]:
        """Return a block of a Ray Dataset with a column of predictions added."""
        return {**block, KEY: self.as_column(columns.shard(block))}

    def add_to_records(self, columns: Columns, records: Iterator[Any]) -> Iterator[tuple[Any, ...]]:
        """Yield each record of a Spark partition with its prediction appended."""
        for piece, shard in columns.shards(records):
            made = self.as_column(shard).astype(float).tolist()
            yield from ((*record, value) for record, value in zip(piece, made, strict=True))


def predict(net: torch.nn.Module, data: Any, columns: Columns, config: dict[str, Any]) -> Any:
    """Return the predictions of `net` for any kind of `data`, in the form that `Estimator.predict` describes."""
    engine, batch_size = engine_of(data), config["batch_size"]
    predictor = _Predictor(net, batch_size, may_use_gpu=engine is None)
    if engine == "ray":
        return in_order(data).map_batches(lambda block: predictor.add_to_block(columns, block), batch_size=None)
    if engine == "spark":
        return _add_column(predictor, data, columns) if is_table(data) else data.map(predictor.add_to_shard)
    if is_dataset(data):
        items = data if isinstance(data, torch.utils.data.IterableDataset) else DataFromDataset(data, shuffle=False)
        return predictor.on_batches(map(_input_of, BatchData(items, batch_size, remainder=True)))
    if callable(data):
        return predictor.on_batches(map(_input_of, data(config, KV(0, 1))))
    if is_shard_list(data):
        return [predictor.add_to_shard(shard) for shard in data]
    is_labelled = isinstance(data, Mapping) or (isinstance(data, tuple) and len(data) == 2)
    return predictor.on_shard(data if is_labelled else {"x": data})


def _input_of(batch: Any) -> Any:
    return datapoints.component(batch, "x") if isinstance(batch, Mapping) else datapoints.as_components(batch)[0]


def _add_column(predictor: _Predictor, frame: Any, columns: Columns) -> Any:
    from pyspark.sql import types

    frame = frame.drop(KEY)
    predicted = frame.rdd.mapPartitions(functools.partial(predictor.add_to_records, columns))
    kind: Any = types.DoubleType()
    for dimensions in predicted.map(lambda record: np.ndim(record[-1])).take(1):
        for _ in range(dimensions):
            kind = types.ArrayType(kind)
    return frame.sparkSession.createDataFrame(
        predicted, types.StructType([*frame.schema, types.StructField(KEY, kind)])
    )
