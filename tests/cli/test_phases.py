import json
from contextlib import suppress

import pytest
from hypothesis import given
from hypothesis import strategies as st

from common.base.errors import UserError
from common.cli.phases import parse_phases
from common.data.pipeline.crops import Stage

ENTRIES = [
    {"ep": 0, "sz": 128, "bs": 256, "trndir": "-sz/160"},
    {"ep": (0, 4), "lr": (0.02, 0.2)},
    {"ep": 2, "bs": 64, "sz": 999, "keep_dl": True},
    {"ep": (4, 6), "lr": (0.2, 0), "epoch_step": True},
    {"ep": 5, "sz": 224, "min_scale": 0.5},
    {"ep": 8, "lr": 0.3},
]


@pytest.mark.parametrize("write", [repr, json.dumps, lambda entries: "\n " + json.dumps(entries, indent=2)])
def test_stages_and_rates(write):
    phases = parse_phases(write(ENTRIES))
    assert phases.stages == (
        Stage(0, 128, 145, 256, None, "-sz/160"),
        Stage(2, 128, 145, 64, None, "-sz/160"),
        Stage(5, 224, 255, 64, 0.5),
    )
    rates = [phases.rate(epoch, before_first=9) for epoch in (0, 1.5, 4.9, 5.5, 7, 8, 50)]
    assert rates == pytest.approx([0.02, 0.0875, 0.2, 0.1, 0, 0.3, 0.3])


@pytest.mark.parametrize(
    ("second", "words"),
    [
        ("{'ep': 1, 'size': 32}", "'size' is not one of|something to set"),
        ("{'ep': 1, 'bs': 3, 'size': 32}", "'size' is not one of"),
        ("{'sz': 32}", "needs 'ep'"),
        ("{'ep': 1, 'bs': 0}", "'bs' takes a whole number"),
        ("{'ep': 1, 'sz': 1e9}", "'sz' takes"),
        ("{'ep': 0, 'sz': 64}", "must come after 0"),
        ("{'ep': 1, 'lr': (0.1, 0.2)}", "pair of rising epochs"),
        ("{'ep': (1, 2, 3), 'lr': 1}", "'ep' takes"),
        ("{'ep': 1, 'lr': 1e999}", "'lr' takes"),
        ("{'ep': 1, 'lr': lr * 2}", "plain values"),
        ("{'ep': 1 'bs': 2}", "cannot be read"),
        ("{'ep': 1, 'trndir': '" + "x" * 30_000 + "'}", "limit of 20,000"),
    ],
    ids=lambda text: text[:30],
)
def test_a_bad_entry_is_named(second, words):
    with pytest.raises(UserError, match=words) as error:
        parse_phases(f"[{{'ep': 0, 'sz': 32}}, {second}]")
    assert "entry 2" in str(error.value).lower()


def test_nothing_is_executed(tmp_path):
    with pytest.raises(UserError, match="Entry 1"):
        parse_phases(f"[open({str(tmp_path / 'made')!r}, 'w')]")
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    "text",
    ["", "[]", "5", "[" * 9000, "[" + "-" * 9000 + "1]", "[{[]: 1}]", "[\0]", "[" + "9" * 9000 + "]"],
    ids=range(8),
)
def test_other_texts_are_refused(text):
    with pytest.raises(UserError, match="--phases"):
        parse_phases(text)


values = st.recursive(
    st.integers(-1, 9) | st.floats() | st.booleans() | st.none() | st.text(max_size=2), st.lists, max_leaves=3
)


@given(st.lists(st.dictionaries(st.sampled_from(["ep", "sz", "bs", "lr", "keep_dl", "trndir"]), values), max_size=3))
def test_any_entries_give_a_message_or_usable_phases(entries):
    with suppress(UserError):
        phases = parse_phases(repr(entries))
        assert 0 <= phases.rate(3.5, before_first=0.1) < 1e9
        assert [stage.epoch for stage in phases.stages] == sorted({stage.epoch for stage in phases.stages})
