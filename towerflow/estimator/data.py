"""Every kind of data that an Estimator takes, as a PerTowerInput."""

import functools
import itertools
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from torch.utils.data import IterableDataset, Subset

from towerflow.cluster import rank_process
from towerflow.dataflow.base import length_of
from towerflow.dataflow.input_source import PerTowerInput
from towerflow.dataflow.passes import FixedSizeData
from towerflow.dataflow.sources import DataFromDataset, DataFromGenerator
from towerflow.dataflow.transforms import BatchData
from towerflow.estimator import rows
from towerflow.utils import checks, logger

_ROWS_IN_A_SHARD = 4096  # cut from a DataFrame


@dataclass(frozen=True)
class KV:
    """What a data function is told of its worker: its rank, and the number of workers."""

    rank: int
    num_workers: int


@dataclass(frozen=True)
class Columns:
    """The names of a table's feature and label columns. Both are empty for data that is no table."""

    features: Sequence[str]
    labels: Sequence[str]

    @classmethod
    def of(cls, data: Any, feature_cols: Any, label_cols: Any, labelled: bool = True) -> "Columns":
        """Return the columns of `data` that the user named, by default "x" and "y", or raise if it lacks one."""
        if not is_table(data):
            if feature_cols is not None or label_cols is not None:
                raise ValueError("feature_cols and label_cols are for a Ray Dataset or a Spark DataFrame.")
            return cls((), ())
        features = checks.names("feature_cols", feature_cols or "x")
        labels = checks.names("label_cols", label_cols or "y") if labelled else []
        known = data.columns() if engine_of(data) == "ray" else data.columns
        for name in (name for name in (*features, *labels) if known and name not in known):
            raise ValueError(f"The data has no column {name!r}. Set feature_cols and label_cols from {known}.")
        return cls(features, labels)

    def shard(self, table: Mapping[str, Any]) -> rows.Shard:
        """Return the shard that these columns of `table` make."""
        return rows.from_columns(table, self.features, self.labels)

    def shards(self, records: Iterator[Any]) -> Iterator[tuple[list[Any], rows.Shard]]:
        """Yield a DataFrame's partition in pieces, each both as its records and as a shard."""
        while piece := list(itertools.islice(records, _ROWS_IN_A_SHARD)):
            yield piece, self.shard({name: [row[name] for row in piece] for name in (*self.features, *self.labels)})


def engine_of(data: Any) -> str | None:
    """Return "ray" or "spark" if that engine holds `data`, or else None."""
    package = type(data).__module__.partition(".")[0]
    return {"ray": "ray", "pyspark": "spark"}.get(package)


def is_table(data: Any) -> bool:
    """Return whether `data` is a Ray Dataset or a Spark DataFrame."""
    return engine_of(data) is not None and hasattr(type(data), "columns")


def is_dataset(data: Any) -> bool:
    """Return whether `data` is a torch Dataset, or is indexed like one and is no array or container."""
    looks_like_one = hasattr(data, "__getitem__") and hasattr(data, "__len__") and not hasattr(data, "shape")
    return isinstance(data, IterableDataset) or (looks_like_one and not isinstance(data, (tuple, list, Mapping, str)))


def is_shard_list(data: Any) -> bool:
    """Return whether `data` is a list of dicts, each of which is a shard."""
    return isinstance(data, list) and all(isinstance(shard, Mapping) for shard in data)


@dataclass
class Source:
    """The data of one argument of `fit` or `evaluate`. A cluster shares out `held` to its workers under `name`."""

    name: str
    data: Any
    columns: Columns
    config: dict[str, Any]  # with `batch_size` and `train_resize_batch_num`
    shuffle: bool

    @property
    def held(self) -> Any:
        """Return the needed part of the data if Ray or Spark holds it, or else None."""
        if engine_of(self.data) is None:
            return None
        if not is_table(self.data):
            return self.data
        columns = self.columns
        names = list(dict.fromkeys([*columns.features, *columns.labels]))
        if engine_of(self.data) == "ray":
            return self.data.select_columns(names) if self.data.columns() not in (names, None, []) else self.data
        return self.data.select(*(f"`{name}`" for name in names)).rdd.mapPartitions(
            lambda records: (shard for _, shard in columns.shards(records))
        )

    def as_input(self) -> PerTowerInput:
        """Return an input that gives each tower its own share of the data, in batches."""
        data, batch_size = self.data, self.config["batch_size"]
        cut = functools.partial(_cut_shards, self.name, batch_size, self.shuffle)
        read: Callable[[int, int], Any]
        if engine := engine_of(data):
            read = functools.partial(_read_held, cut, self.name, self.columns if engine == "ray" else None)
        elif is_dataset(data):
            read = functools.partial(_read_dataset, data, batch_size, self.shuffle)
        elif callable(data):
            return PerTowerInput(functools.partial(_call, data, self.config))  # which resizes itself, if it wants to
        elif is_shard_list(data):
            shards = [rows.as_shard(shard) for shard in data]
            read = lambda tower, towers: cut(tower, shards[tower::towers])  # noqa: E731
        elif isinstance(data, (tuple, list, Mapping)):
            whole = rows.as_shard(data)
            read = lambda tower, towers: cut(tower, [rows.take_rows(whole, slice(tower, None, towers))])  # noqa: E731
        else:
            raise TypeError(
                f"{self.name} must be (x, y), a list of shards, a torch Dataset, a function of (config, kv), a Ray "
                f"Dataset, or a Spark DataFrame or RDD, not {type(data).__name__}. Such a function can return a loader."
            )
        size = self.config["train_resize_batch_num"] if self.shuffle else None
        return PerTowerInput(functools.partial(_resize, read, size) if size else read)


def _cut_shards(name: str, batch_size: int, shuffle: bool, tower: int, shards: list[rows.Shard]) -> Iterable[Any]:
    filled = [shard for shard in shards if rows.count_rows(shard)]
    logger.info("Worker %d has %d row(s) of %s.", tower, sum(map(rows.count_rows, filled)), name)
    return BatchData(rows.Rows(rows.join(filled), shuffle), batch_size, remainder=True) if filled else []


def _read_held(cut: Callable[..., Any], name: str, columns: Columns | None, tower: int, towers: int) -> Any:
    held = rank_process.take_shards(name)
    return cut(tower, [columns.shard(block) for block in held if block] if columns else list(map(rows.as_shard, held)))


def _read_dataset(dataset: Any, batch_size: int, shuffle: bool, tower: int, towers: int) -> Any:
    own: Any
    if isinstance(dataset, IterableDataset):
        own = DataFromGenerator(lambda: itertools.islice(dataset, tower, None, towers))
    else:
        own = DataFromDataset(Subset(dataset, range(tower, len(dataset), towers)), shuffle)
    return BatchData(own, batch_size, remainder=True)


def _call(function: Callable[..., Any], config: dict[str, Any], tower: int, towers: int) -> Any:
    return function(config, KV(tower, towers))


def _resize(read: Callable[[int, int], Any], size: int, tower: int, towers: int) -> Any:
    flow = read(tower, towers)
    return flow if length_of(flow) == 0 else FixedSizeData(flow, size)
