"""Random pipelines. No torch here, so data processes start quickly."""

import gzip
import io
import itertools
import os
import pickle
import tarfile
from pathlib import Path

import numpy as np
from hypothesis import strategies as st

import towerflow.dataflow as df
from towerflow.dataflow.base import restart
from towerflow.dataflow.lifecycle import release
from towerflow.dataflow.stream import Stream
from towerflow.utils import seeding

COUNT = 40


class Drawing(df.RNGDataFlow):
    """Resumes by replay."""

    def __init__(self, values):
        self.values = values

    def __len__(self):
        return len(self.values)

    def __iter__(self):
        yield from ([int(value)] for value in self.rng.permutation(self.values))


class Counting(df.DataFlow):
    """Resumes by its state."""

    def __init__(self, values):
        self.values, self.done = values, 0

    def __len__(self):
        return len(self.values)

    def __iter__(self):
        while self.done < len(self.values):
            self.done += 1
            yield [self.values[self.done - 1]]
        self.done = 0

    def state_dict(self):
        return {"done": self.done}

    def load_state_dict(self, state):
        self.done = state["done"]


def noisy(datapoint):
    """Draws as augmentors do, which is exact in threads too."""
    return [datapoint[0] + int(seeding.ambient_rng().randint(1000)) * 1000]


def drop_some(datapoint):
    return None if datapoint[0] % 1000 % 4 == 3 else noisy(datapoint)


def fold(datapoint):
    """One number that depends on every value and its place, and that `drop_some` keeps."""
    values = np.concatenate([np.ravel(component) for component in datapoint]).tolist()
    return [sum(place * value for place, value in enumerate(values, 1)) % 1_000_003 * 1000]


def stored(kind):
    """A source over small files of that kind, in the working directory. Each block is a file."""

    def make(values):
        paths = [f"{kind}-{values[0]}-{len(values)}-{part}" for part in range(2)]
        for path, own in zip(paths, np.array_split(values, 2), strict=True):
            if not os.path.exists(path):
                WRITERS[kind](path, own.tolist())
        if kind == "tokens":
            return df.MapData(df.dataset.Tokens(paths, 1), lambda point: [int(point[0][0])], one_to_one=True)
        source = {"parquet": df.dataset.Parquet, "tar": df.dataset.TarShards}.get(kind, df.dataset.JsonLines)(paths)
        return df.MapData(source, lambda row: [int(row["v"])], one_to_one=True)

    return make


def write_tar(path, values):
    with tarfile.open(path, "w") as archive:
        for value in values:
            (member := tarfile.TarInfo(f"{value}.v")).size = len(content := str(value).encode())
            archive.addfile(member, io.BytesIO(content))


def write_parquet(path, values):
    import pyarrow.parquet

    pyarrow.parquet.write_table(pyarrow.table({"v": values}), path, row_group_size=2)


def as_lines(values):
    return "".join(f'{{"v": {value}}}\n' for value in values).encode()


def as_document(datapoint):
    """From 0 to 6 tokens, and at least one for a value that `fold` or `drop_some` has made."""
    return {"input_ids": [datapoint[0] + place for place in range((datapoint[0] % 1000 + 3) % 7)]}


def packed(ds, n, batch=None):
    rows = df.PackedData(df.MapData(ds, as_document, one_to_one=True), n)
    rows = df.SelectComponent(df.BatchData(rows, batch) if batch else rows, ["input_ids", "position_ids"])
    return df.FixedSizeData(df.MapData(rows, fold, one_to_one=True), 5)


def collate(samples):
    return [fold(samples)[0] + 1000 * int(seeding.ambient_rng().randint(1000))]


WRITERS = {
    "parquet": write_parquet,
    "tar": write_tar,
    "lines": lambda path, values: Path(path).write_bytes(as_lines(values)),
    "gzip": lambda path, values: Path(path).write_bytes(gzip.compress(as_lines(values))),
    "tokens": lambda path, values: np.uint16([*values, 0]).tofile(path),
}
SOURCES = {
    **{kind: stored(kind) for kind in WRITERS},
    "list": lambda values: df.DataFromList([[value] for value in values]),
    "arrays": lambda values: df.DataFromArrays(values),
    "dataset": lambda values: df.DataFromDataset([(value,) for value in values]),
    "drawing": Drawing,
    "counting": Counting,
}
# Each is built from its input, a small number and the count of workers, which is 0 for none.
STAGES = {
    "map": lambda ds, n, workers: df.MapData(ds, noisy, one_to_one=True),
    "filter": lambda ds, n, workers: df.MapData(ds, drop_some),
    "batch": lambda ds, n, workers: df.MapData(df.BatchData(ds, n, remainder=True), fold, one_to_one=True),
    "collate": lambda ds, n, workers: df.BatchData(ds, n, remainder=True, collate_fn=collate),
    "pack": lambda ds, n, workers: packed(ds, n),
    "pack and batch": lambda ds, n, workers: packed(ds, 1 + n // 3, batch=2),
    "fixed": lambda ds, n, workers: df.FixedSizeData(ds, 2 * n + 1),
    "fixed afresh": lambda ds, n, workers: df.FixedSizeData(ds, 2 * n + 1, keep_state=False),
    "repeat": lambda ds, n, workers: df.RepeatedData(ds, n),
    "endless": lambda ds, n, workers: df.FixedSizeData(df.RepeatedData(ds, -1), 3 * n),
    "shuffle": lambda ds, n, workers: df.FixedSizeData(df.LocallyShuffleData(ds, n + 2, 1 + n % 2), 4 * n),
    "cache": lambda ds, n, workers: df.CacheData(ds, shuffle=n > 1),
    "select": lambda ds, n, workers: df.SelectComponent(ds, [0]),
    "feed": lambda ds, n, workers: df.FeedInput(ds),
    "thread map": lambda ds, n, workers: df.MultiThreadMapData(ds, workers + 1, drop_some, buffer_size=n + workers),
    "threads": lambda ds, n, workers: df.MultiThreadRunner(lambda: ds, n + workers, workers + 1),
    "processes": lambda ds, n, workers: df.MultiProcessRunner(ds, n + workers, workers) if workers else ds,
    "process map": lambda ds, n, workers: df.MultiProcessMapData(ds, workers, drop_some, buffer_size=n),
    "strict process map": lambda ds, n, workers: df.MultiProcessMapData(ds, workers, noisy, strict=True),
}
JOINS = {
    "concat": df.ConcatData,
    "mix": df.RandomMixData,
    "weighted": lambda flows: df.RandomMixData(flows, [0.7, 0.3]),
    "join": lambda flows: df.MapData(df.JoinData(flows), fold, one_to_one=True),
}
INDEXED = {"list", "arrays", "dataset", "map", "batch", "fixed", "fixed afresh", "repeat", "endless", "select"}
INDEXED |= {*WRITERS, "collate"}
IN_PROCESSES = {"processes", "process map", "strict process map"}


def plans(names):
    """Nested tuples that `build` takes."""
    sources = st.tuples(st.sampled_from([name for name in SOURCES if name in names]), st.integers(2, 9))
    steps = st.lists(st.tuples(st.sampled_from(sorted(names & STAGES.keys())), st.integers(1, 4)), max_size=3)

    def chain(inputs):
        return st.builds(lambda plan, above: [*itertools.accumulate(above, stack, initial=plan)][-1], inputs, steps)

    def stack(plan, step):
        return *step, plan

    return chain(chain(sources) | st.tuples(st.sampled_from(sorted(JOINS)), chain(sources), chain(sources)))


def build(plan, workers=0, starts=None):
    name, *rest = plan
    starts = starts or itertools.count(0, 100)
    if name in SOURCES:
        start = next(starts)
        return SOURCES[name](list(range(start, start + rest[0])))
    if name in JOINS:
        return JOINS[name]([build(part, workers, starts) for part in rest])
    return STAGES[name](build(rest[1], workers, starts), rest[0], workers)


def values_of(datapoints):
    return [np.asarray(datapoint[0]).tolist() for datapoint in datapoints]


def plainly(flow, count, seed=5):
    """The first values of plain iteration, pass after pass."""
    flow.seed(seed)
    return values_of(itertools.islice((datapoint for _ in range(count) for datapoint in flow), count))


def stop_and_resume(make, stops):
    """Each part is read from a new pipeline, which knows only the last one's saved state."""
    values, saved = [], None
    for count in np.diff([0, *sorted(stops), COUNT]):
        restart(flow := make(), 5)
        stream = Stream(flow, saved)
        values += values_of(stream.take(1)[0] for _ in range(count))
        saved = pickle.loads(pickle.dumps(stream.state_dict()))
        release(flow)
    return values
