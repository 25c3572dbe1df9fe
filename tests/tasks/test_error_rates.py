import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from common.tasks.speech import count_errors, decode_greedily

words = st.text("AB'", min_size=1, max_size=3)


@given(
    st.lists(st.tuples(st.lists(words, min_size=1, max_size=6), st.lists(words, max_size=6)), min_size=1, max_size=4)
)
def test_the_rates_equal_jiwers(pairs):
    jiwer = pytest.importorskip("jiwer")
    references, hypotheses = ([" ".join(pair[side]) for pair in pairs] for side in (0, 1))
    word_edits, word_count, edits, characters = np.sum(list(map(count_errors, references, hypotheses)), axis=0)
    assert word_edits / word_count == pytest.approx(jiwer.wer(references, hypotheses))
    assert edits / characters == pytest.approx(jiwer.cer(references, hypotheses))


def test_greedy_decoding():
    assert decode_greedily([3, 1, 1, 0, 1, 3, 0, 3, 2, 2, 0], "_AB ") == "AA B"
