"""How every trainer's step begins and ends on a device."""

from collections.abc import Sequence
from typing import Any

from towerflow.towers import feed
from towerflow.towers.blame import doing
from towerflow.towers.group import Group
from towerflow.towers.hooks import Record
from towerflow.towers.inputs import Inputs
from towerflow.towers.replica import Order, Replica, Scalars

Fetched = list[tuple[float, list[Any]]]  # the weight and the fetches of each tower that ran
StepResult = tuple[Fetched, list[Scalars], list[Record]]


def prepare(group: Group, order: Order, share: feed.Share) -> tuple[dict[int, Inputs], list[float]]:
    """The inputs of this device's towers that will run, and the weights of all its towers."""
    group.meter.switch("data")
    inputs, weights = weigh(group.replica, order, group.towers, feed.take(group, share))
    group.meter.samples += sum(weights)
    group.meter.switch("compute")
    return inputs, weights


def weigh(
    replica: Replica, order: Order, towers: Sequence[int], datapoints: list[Any]
) -> tuple[dict[int, Inputs], list[float]]:
    inputs, weights = {}, []
    for tower, datapoint in zip(towers, datapoints, strict=True):
        with doing(f"preparing tower {tower} at step {order.global_step}"):
            own = None if datapoint is None else replica.stager.to_host(datapoint)
            weights.append(0.0 if own is None else replica.weigh(own))
        if own is not None and weights[-1]:
            inputs[tower] = own
    return inputs, weights


def all_weights(group: Group, own: list[float]) -> list[float]:
    return [weight for theirs in group.link.gather(own) for weight in theirs]


def result(replica: Replica, fetched: Fetched) -> StepResult:
    return fetched, replica.take_scalars(), replica.hooks.take_records()
