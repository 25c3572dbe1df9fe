import numpy as np

from common.base.seeding import random_bits


def test_random_bits_are_splitmix64():
    # The first outputs of the reference implementation from the seed 1234567.
    assert random_bits(1234567, np.arange(2)).tolist() == [6457827717110365317, 3203168211198807973]
