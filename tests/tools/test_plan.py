import shlex
from itertools import product
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from common.base.errors import UserError
from common.tools.plan import best_of, read_plan, search
from tests.helpers import SAVED_FORMS

PLAN = """# a comment
run: python train.py --data 'my photos' \\
     --epochs 2  # another
tune: --val-split 0.1
sgd: --lr 0.1*2 --wd=5e-4*4
plain:
"""


@pytest.fixture(scope="module")
def plan_of(tmp_path_factory):
    file = tmp_path_factory.mktemp("plans") / "my.plan"

    def read(content):
        file.write_bytes(content.encode() if isinstance(content, str) else content)
        return read_plan(file)

    return read


@pytest.mark.parametrize("variant", SAVED_FORMS)
def test_a_plan_as_people_save_it(plan_of, variant):
    run, tune, (sgd, plain) = plan_of(SAVED_FORMS[variant](PLAN))
    assert (run, tune) == (["python", "train.py", "--data", "my photos", "--epochs", "2"], ["--val-split", "0.1"])
    assert (sgd.words_at((-1, 2)), plain.words_at(())) == (["--lr", "0.05", "--wd=0.008"], [])


@pytest.mark.parametrize(
    ("word", "values"),
    [
        ("0.1*3", ["0.01111", "0.03333", "0.1", "0.3", "0.9"]),
        ("1-0.3*2", ["0.925", "0.85", "0.7", "0.4", None]),
        ("1-0.0002*2", ["0.99995", "0.9999", "0.9998", "0.9996", "0.9992"]),
        ("1-1*2", ["0.75", "0.5", "0", None, None]),
        ("6*2", [None, "3", "6", "12", "24"]),
        ("12345*10", [None, None, "12345", "123450", "1234500"]),
        ("100.0*100", ["0.01", "1", "100", "10000", "1000000"]),
        ("6.0*2", ["1.5", "3", "6", "12", "24"]),
    ],
)
def test_an_axis(plan_of, word, values):
    ((axis,),) = (method.axes for method in plan_of(f"run: python\nmine: --x {word}").methods)
    assert [axis.value(exponent) for exponent in range(-2, 3)] == values


@pytest.mark.parametrize(
    ("words", "values", "at_centre"),
    [
        ("--betas 1-0.1*2 1-0.01*4", {"betas-1": "0.9", "betas-2": "0.99"}, "--betas 0.9 0.99"),
        ("--sync-args k=1 share=.5*2", {"share": "0.5"}, "--sync-args k=1 share=0.5"),
        ("--optimizer-args betas=0.9,1-0.01*2", {"betas": "0.99"}, "--optimizer-args betas=0.9,0.99"),
        ("--factorize layer1*2 'blocks.*' -b 32*2", {"b": "32"}, "--factorize layer1*2 'blocks.*' -b 32"),
    ],
)
def test_axes_are_named_for_their_flags(plan_of, words, values, at_centre):
    (method,) = plan_of(f"run: python\nmine: {words}").methods
    centre = (0,) * len(values)
    assert (method.values(centre), method.words_at(centre)) == (values, shlex.split(at_centre))


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("sgd: --lr 1", "needs a line such as `run:"),
        ("run: python", "one for each method"),
        ("run: python\n--optimizer a.py:B", "line 2 does not start with a name"),
        ("run: python\n../up: --lr 1", "line 2 does not start with a name"),
        ("run: python\na: \nA: --lr 1", "line 3 repeats the name A"),
        ("run: python --seed=3\na:", "line 1 has --seed=3"),
        ("run: python\na: --output_dir x", "line 2 has --output_dir"),
        ("run: python --lr 0.1*2\na:", "Put it on the methods' lines"),
        ("run: python\na: --lr 0.1*2 --lr=1", "tunes --lr, but sets it again"),
        ("run: python\nTune: --args k=1\na: --args k=1*2", "tunes k, but sets it again"),
        *((f"run: python\na: --lr {typo}", "Write one") for typo in ("0.1 * 2", "0.1**2", "0.1 *2")),
        ("run: python\na: --data 'x", "No closing quotation"),
        ("run: python\na: 1*2 1*2 1*2 1*2", "has 4 axes"),
        *(
            (f"run: python\na: --x {axis}", "is no axis")
            for axis in ("0*2", "-1*2", "1*1", "1*0.5", "1-2*2", "1e999*2")
        ),
    ],
)
def test_a_mistake_is_named(plan_of, text, words):
    with pytest.raises(UserError, match=words):
        plan_of(text)


@given(st.lists(st.text(st.sampled_from("ab $(;`'\"\\é=-"), max_size=6), max_size=4))
def test_quoted_words_come_back(plan_of, words):
    assert plan_of(f"run: python {shlex.join(words)}\nmine:").run == ["python", *words]


@given(st.lists(st.sampled_from(["0.1*2", "2*2", "1-0.6*2"]), min_size=1, max_size=3), st.integers(1, 20), st.randoms())
def test_any_search_spends_its_trials_and_more_repeat_none(plan_of, axes, trials, random):
    (method,) = plan_of(f"run: python\nmine: {' '.join(axes)}").methods
    scores = {}

    def merit_at(point):
        return scores.setdefault(point, random.choice([-float("inf"), 0, 1, len(scores)]))

    merits, due = search(method, trials, merit_at)
    assert len(merits) == len(scores) == trials and not due and all(map(method.has, merits))
    assert best_of(method, merits) == next(point for point in scores if scores[point] == max(scores.values()))
    assert [*search(method, trials + 5, merit_at)[0]][:trials] == [*merits]


def test_a_round_waits_for_all_of_its_points(plan_of):
    (method,) = plan_of("run: python\nmine: 0.1*2 0.1*2").methods
    everywhere = {point: sum(point) for point in product(range(-5, 6), repeat=2) if point != (0, -1)}
    merits, due = search(method, 13, everywhere.get)
    assert (len(merits), due) == (4, [(0, -1)])


def test_the_example_gives_each_optimizer_the_same_axes():
    methods = read_plan(Path(__file__).parents[2] / "examples/optimizers.plan").methods
    assert {method.name: [axis.name for axis in method.axes] for method in methods} == {
        name: ["lr", "wd"] for name in ("sgd", "adamw", "muon", "soap")
    }
