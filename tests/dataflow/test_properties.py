"""Every way of reading a pipeline gives the stream of plain iteration."""

import itertools
import pickle

import cloudpickle
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

import towerflow as tf
from tests.support.pipelines import (
    COUNT,
    IN_PROCESSES,
    INDEXED,
    SOURCES,
    STAGES,
    build,
    plainly,
    plans,
    stop_and_resume,
    values_of,
)
from towerflow.dataflow.stage import is_indexed
from towerflow.dataflow.stream import Stream, can_seek
from towerflow.device.readers import IndexedReader

EVERYTHING = {*SOURCES, *STAGES}


def examples(count):
    return settings(
        max_examples=count, deadline=None, derandomize=True, database=None, suppress_health_check=list(HealthCheck)
    )


@examples(80)
@given(plan=plans(INDEXED), towers=st.integers(1, 5), first_step=st.integers(0, 3), batch=st.integers(1, 7))
def test_devices_that_read_their_own_shares_from_any_step(plan, towers, first_step, batch):
    def read(flow, split):
        shares = [range(0, towers // 2), range(towers // 2, towers)]
        readers = [IndexedReader(pickle.loads(cloudpickle.dumps(flow)), own, towers, split, 1) for own in shares if own]
        return [[point for reader in readers for point in reader.take(step)] for step in range(first_step, 8)]

    flow = build(plan)
    assert is_indexed(flow)
    expected = plainly(flow, 8 * towers)[first_step * towers :]
    assert values_of(itertools.chain(*read(flow, split=False))) == expected
    batches = plainly(flow := tf.BatchData(flow, batch, remainder=True), 8)[first_step:]
    assert [[*itertools.chain(*values_of(filter(None, parts)))] for parts in read(flow, split=True)] == batches


@examples(150)
@given(plan=plans(EVERYTHING), stops=st.sets(st.integers(1, COUNT - 1), min_size=1, max_size=4))
def test_stopping_and_resuming(plan, stops):
    assert stop_and_resume(lambda: build(plan), stops) == plainly(build(plan), COUNT)


@examples(100)
@given(plan=plans(EVERYTHING - {"filter", "drawing"}), stops=st.sets(st.integers(1, COUNT - 1), min_size=1, max_size=6))
def test_a_pipeline_with_no_hidden_state_resumes_without_replaying(plan, stops):
    with pytest.MonkeyPatch.context() as patch:
        if can_seek(build(plan)):
            patch.delattr(Stream, "_replay")
        assert stop_and_resume(lambda: build(plan), stops) == plainly(build(plan), COUNT)


@examples(80)
@given(plan=plans(EVERYTHING - IN_PROCESSES), stop=st.integers(1, COUNT - 1))
def test_any_number_of_threads(plan, stop):
    assert stop_and_resume(lambda: build(plan, workers=3), {stop}) == plainly(build(plan), COUNT)


@pytest.mark.slow
@examples(12)
@given(
    top=st.sampled_from(sorted(IN_PROCESSES)),
    above=st.sampled_from(["batch", "fixed afresh", "shuffle", "map"]),
    plan=plans(EVERYTHING),
    counts=st.permutations([1, 3]),
    stop=st.integers(1, COUNT - 1),
)
def test_any_number_of_processes_also_across_a_stop(top, above, plan, counts, stop):
    plan, workers = (above, 2, (top, 3, plan)), iter(counts)
    assert stop_and_resume(lambda: build(plan, next(workers)), {stop}) == plainly(build(plan), COUNT)
