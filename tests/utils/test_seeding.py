import pickle

import numpy as np
import pytest

from towerflow.utils import seeding


@pytest.mark.parametrize("seed", [0, 2**64 - 1, *(seeding.derive(number) for number in range(3))])
def test_a_generator_is_numpys_own_for_that_seed_also_once_pickled(seed):
    ours = seeding.generator(seed)
    assert pickle.dumps(ours) == pickle.dumps(theirs := np.random.RandomState(seed >> 32))
    assert ours.normal(size=1001).tolist() == theirs.normal(size=1001).tolist()
