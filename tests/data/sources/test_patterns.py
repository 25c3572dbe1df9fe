import shutil
import subprocess
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from common.base.errors import UserError
from common.data.sources.tar_files import expand, expand_braces

WORDS = st.text("ab1-_", max_size=3)
NUMBERS = st.builds(lambda number, width: str(number).zfill(width), st.integers(7, 12), st.integers(0, 4))
BRACES = st.one_of(
    st.builds("{{{}..{}}}".format, NUMBERS, NUMBERS),
    st.lists(WORDS, min_size=2, max_size=3).map(lambda words: "{" + ",".join(words) + "}"),
    st.just("{a,{b,c}d}"),
    st.just("{a}"),
)


@pytest.mark.skipif(not shutil.which("bash"), reason="needs bash")
@given(st.lists(st.one_of(WORDS, BRACES), max_size=4))
def test_braces_expand_as_in_bash(parts):
    pattern = "x" + "".join(parts)
    expected = subprocess.check_output(["bash", "-c", f"echo {pattern}"], text=True).split()
    assert sorted({*expand_braces(pattern)}) == sorted(set(expected))


@given(st.text("{}.,019a*:/", min_size=1, max_size=14))
def test_any_text_gives_names_or_a_message(text):
    try:
        assert all(isinstance(path, Path) for path in expand(Path(f"/nowhere/{text}")))
    except UserError as error:
        assert "Check" in str(error)


def test_stars_lists_and_names_that_only_look_like_patterns(tmp_path):
    for name in ("a-08.tar", "a-09.tar", "b.tar", "{1,2}*.tar"):
        (tmp_path / name).touch()
    found = expand(Path(f"{tmp_path}/a-*.tar::{tmp_path}/{{b,a-09}}.tar"))
    assert [path.name for path in found] == ["a-08.tar", "a-09.tar", "b.tar"]
    assert expand(tmp_path / "{1,2}*.tar") == [tmp_path / "{1,2}*.tar"]


@pytest.mark.parametrize(
    ("pattern", "words"),
    [
        ("{0..99999999999999999}.tar", "over 100,000"),
        ("{0..999}{0..999}.tar", "over 100,000"),
        ("/nowhere/*.tar", "No file matches"),
        ("https://example.invalid/train-{0..9}.tar", "download them"),
        ("pipe:cat train.tar", "download them"),
    ],
)
def test_refused(pattern, words):
    with pytest.raises(UserError, match=words):
        expand(Path(pattern))
