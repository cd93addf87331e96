import random

import numpy as np
import pytest
import torch

from canter.core import snapshot
from canter.core.process_streams import load_process, save_process


def with_numpys_state_as_a_tuple():
    return snapshot.freeze([random.getstate(), np.random.get_state(), torch.get_rng_state()])


@pytest.mark.parametrize("save", [save_process, with_numpys_state_as_a_tuple])
def test_a_workers_streams_go_on_from_either_stored_form(save):
    saved, draws = save(), []
    for _ in range(2):
        draws.append((random.random(), np.random.normal(), torch.rand(()).item()))
        load_process(saved)
    assert draws[0] == draws[1]
