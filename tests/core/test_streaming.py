import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from canter.core import streaming


@given(st.integers(4096, 4300), st.integers(1, 3), st.integers(0, 70), st.sampled_from("Bf"), st.booleans())
def test_a_streamed_step_fills_its_place_and_no_byte_beside_it(size, rows, shift, dtype, is_flipped):
    memory = np.full(shift + rows * 3 * size + 70, 7, dtype)
    expected, step = memory.copy(), np.random.default_rng(size).integers(8, 99, (rows, size)).astype(dtype)
    step = step[:, ::-1] if is_flipped else step
    found, wanted = (each[shift:-70].reshape(rows, 3, size).swapaxes(0, 1) for each in (memory, expected))
    streaming.writer(found)(1, step)
    wanted[1] = step
    np.testing.assert_array_equal(memory, expected)
