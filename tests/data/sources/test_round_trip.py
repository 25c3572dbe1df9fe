"""A known data set, written in every form and spelling, reads back as the truth or is refused."""

import csv
import io
import json
import logging
import shutil
from typing import NamedTuple

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from common.base.errors import UserError
from tests.helpers import SAVED_FORMS
from tests.tars import opened, tar_bytes, write_tar

many = settings(max_examples=150, suppress_health_check=[HealthCheck.function_scoped_fixture])
CLASSES = [["cat", "dog", "fox"], ["0", "1", "2"], ["red fox", "dog", "café"], ["bus", "train", "test tube"]]
STEMS = ["{}", "{:04}", "img_{}", "my photo {}", "p.{}", "#{}", "é,{}"]
SPLIT_NAMES = [("train", "val"), ("Training", "Test"), ("seg_train", "seg_test"), ("train2017", "val2017")]


class Sample(NamedTuple):
    split: str
    label: str
    stem: str

    @property
    def content(self):
        return repr(tuple(self)).encode()


@st.composite
def data_sets(draw):
    classes, stem, count = draw(st.sampled_from(CLASSES)), draw(st.sampled_from(STEMS)), draw(st.integers(12, 20))
    numbers = draw(st.permutations(range(count)))
    return [Sample("val" if n % 4 == 3 else "train", classes[n % 3], stem.format(numbers[n])) for n in range(count)]


@pytest.fixture
def root(tmp_path, caplog):
    caplog.set_level(logging.ERROR, "common")

    def emptied():
        shutil.rmtree(tmp_path / "d", ignore_errors=True)
        (tmp_path / "d").mkdir()
        return tmp_path / "d"

    return emptied


def write_files(root, files):
    for name, content in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_bytes(content)


def assert_truth(data, *paths, may_refuse=False, **how):
    try:
        classes, *sources = opened(*paths, **how)
    except UserError:
        if may_refuse:
            return
        raise
    assert sorted(classes) == sorted({sample.label for sample in data})
    for split, source in zip(("train", "val"), sources, strict=True):
        read = sorted((source.read(sample), classes[label]) for sample, label in enumerate(source.labels))
        assert read == sorted((sample.content, sample.label) for sample in data if sample.split == split)


@many
@given(
    data=data_sets(),
    names=st.sampled_from(SPLIT_NAMES),
    form=st.sampled_from(["folders", "one tar", "two tars", "tar of tars", "class tars"]),
    inner=st.sampled_from(["", "images/"]),
    wrapper=st.sampled_from(["", "set/"]),
    given_as=st.sampled_from(["folder", "pair", "shell"]),
)
def test_class_folders(root, data, names, form, inner, wrapper, given_as):
    root, name_of = root(), dict(zip(("train", "val"), names, strict=True))
    files = {(name_of[one.split], one.label, f"{inner}{one.stem}.jpg"): one.content for one in data}
    if form in ("folders", "one tar"):
        flat = {wrapper + "/".join(path): content for path, content in files.items()}
        write_files(root, flat if form == "folders" else {"all.tar": tar_bytes(flat)})
    for name in () if form in ("folders", "one tar") else names:
        own = {path[1:]: content for path, content in files.items() if path[0] == name}
        tars = {f"{a}.tar": tar_bytes({file: own[a, file] for b, file in own if a == b}) for a, _ in own}
        if form == "class tars":
            write_files(root / name, tars)
        else:
            members = tars if form == "tar of tars" else {wrapper + "/".join(path): own[path] for path in own}
            write_tar(root / f"{name}.tar", members)
    top = root / wrapper if form == "folders" else root
    pair = [next(top.glob(f"{name}*"), None) for name in names]
    paths = sorted(top.iterdir()) if given_as == "shell" else pair if given_as == "pair" and all(pair) else [root]
    is_odd = form == "class tars" and (inner or data[0].label == "0" or names not in SPLIT_NAMES[:2])
    assert_truth(data, *paths, may_refuse=given_as == "shell" or is_odd)


@many
@given(
    data=data_sets(),
    endings=st.sampled_from([("jpg", "cls"), ("input.png", "output.cls"), ("JPEG", "json"), ("0.jpg", "0.json")]),
    folder=st.sampled_from(["", "part0/", "./"]),
    name=st.sampled_from(["{}-{:04}.tar", "set_{}{}.tar", "{}/{:05}.tar", "data/{}-{:05}-of-00002.tar"]),
    fault=st.sampled_from([None, None, "unsorted", "label lost", "image lost", "caption"]),
)
def test_shards(root, data, endings, folder, name, fault):
    root, classes = root(), sorted({sample.label for sample in data})
    data = [sample._replace(label=str(classes.index(sample.label))) for sample in data]
    for split in ("train", "val"):
        own = [sample for sample in data if sample.split == split]
        for number in range(2):
            members = []
            for sample in own[number::2]:
                label = json.dumps({"label": int(sample.label)}) if "json" in endings[1] else sample.label
                members += [(f"{folder}{sample.stem}.{end}", c) for end, c in zip(endings, (sample.content, label))]  # noqa: B905
                members += [(f"{folder}{sample.stem}.txt", "a caption")] * (fault == "caption")
            changed = {"unsorted": members[::2] + members[1::2], "label lost": members[:-1], "image lost": members[1:]}
            write_tar(root / name.format(split, number), changed.get(fault, members) if number else members)
    assert_truth(data, root, may_refuse=fault not in (None, "caption"))


def as_r_writes(rows):
    named = [[*[number] * bool(number), *row] for number, row in enumerate(rows)]
    return as_csv(named, delimiter=" ", quoting=csv.QUOTE_ALL)


def as_csv(rows, **options):
    csv.writer(text := io.StringIO(), lineterminator="\n", **options).writerows(rows)
    return text.getvalue()


def with_pandas(rows, **options):
    return pytest.importorskip("pandas").DataFrame(rows[1:], columns=rows[0]).to_csv(**options)


WRITERS = {
    "csv": as_csv,
    "quoted": lambda rows: as_csv(rows, quoting=csv.QUOTE_ALL),
    "excel": lambda rows: "sep=;\nMy labels;;\n;;\n" + as_csv([[*row, "", ""] for row in [*rows, []]], delimiter=";"),
    "from the second column": lambda rows: as_csv([["", *row] for row in rows]),
    "comments": lambda rows: "".join("# as of May\n" + as_csv(part, delimiter="\t") for part in (rows[:3], rows[3:])),
    "joined": lambda rows: as_csv([*rows[:4], rows[0], *rows[4:]]),
    "R": as_r_writes,
    "pandas": with_pandas,
    "pandas tsv": lambda rows: with_pandas(rows, sep="\t"),
    "pandas without index": lambda rows: with_pandas(rows, index=False),
}
EXTRAS = {
    "class_id": lambda n: n % 5,
    "fold": lambda n: n % 4,
    "width": lambda n: "" if n % 2 else 7 + n % 3,
    "note": lambda n: 'seen "twice",\nat dusk' if n == 2 else "",
}


@many
@given(
    data=data_sets(),
    writer=st.sampled_from([*WRITERS]),
    saved=st.sampled_from([*SAVED_FORMS]),
    headers=st.sampled_from([("id", "label"), ("File name", "Class"), ("picture_no", "breed"), ("image", "target")]),
    spelling=st.sampled_from(["{}", "{}.jpg", "images/{}.jpg", "C:\\set\\images\\{}.jpg"]),
    extras=st.lists(st.sampled_from([*EXTRAS]), unique=True, max_size=2),
    splits=st.sampled_from(["two tables", ("split", "train", "test"), ("is_valid", False, True)]),
    order=st.randoms(use_true_random=False),
    is_tarred=st.booleans(),
)
def test_tables(root, data, writer, saved, headers, spelling, extras, splits, order, is_tarred):
    root, files = root(), {f"images/{sample.stem}.jpg": sample.content for sample in data}
    write_files(root, {"all.tar": tar_bytes(files)} if is_tarred else files)
    columns = {headers[0]: [spelling.format(one.stem) for one in data], headers[1]: [one.label for one in data]}
    columns |= {name: [*map(EXTRAS[name], range(len(data)))] for name in extras}
    if splits != "two tables":
        columns[splits[0]] = [splits[1 + (sample.split == "val")] for sample in data]
    order.shuffle(header := [*columns])
    rows, how = [*zip(*map(columns.get, header), strict=True)], {}
    for flag, split in {"train_labels": "train", "labels_file": "val"}.items():
        if splits == "two tables" or split == "train":
            own = [row for row, one in zip(rows, data, strict=True) if splits != "two tables" or one.split == split]
            how[flag] = root / f"{split}.csv"
            how[flag].write_bytes(SAVED_FORMS[saved](WRITERS[writer]([header, *own])))
    # Headers that say nothing leave it to the cells, which may fit several columns.
    assert_truth(data, root, may_refuse=headers[1] == "breed" and (extras or spelling == "{}"), **how)


@many
@given(
    data=data_sets(),
    form=st.sampled_from(["{path}", "{path} {label}", "{path}\t{label}", '"{path}",{label}', '{label};"{path}"']),
    folder=st.sampled_from(["", "./", "/old disk/"]),
    saved=st.sampled_from([*SAVED_FORMS]),
    is_one_missing=st.booleans(),
)
def test_lists_without_a_header(root, data, form, folder, saved, is_one_missing):
    root, paths = root(), {sample: f"{sample.label}/{sample.stem}.jpg" for sample in data}
    write_files(root, {path: sample.content for sample, path in [*paths.items()][is_one_missing:]})
    for split in ("train", "val"):
        lines = (form.format(path=folder + paths[one], label=one.label) + "\n" for one in data if one.split == split)
        (root / f"{split}.txt").write_bytes(SAVED_FORMS[saved]("".join(lines)))
    is_odd = "," in data[0].stem and '"' not in form
    how = {"train_labels": root / "train.txt", "labels_file": root / "val.txt"}
    assert_truth(data, root, may_refuse=is_one_missing or is_odd, **how)


@pytest.mark.parametrize("names", [("jpg", "cls"), ("input.jpg", "output.cls"), ("a.b.png", "cls")])
def test_samples_are_those_that_webdataset_reads(tmp_path, names):
    webdataset = pytest.importorskip("webdataset")
    with webdataset.TarWriter(str(file := tmp_path / "train-0.tar")) as writer:
        for n in range(9):
            writer.write({"__key__": f"v1.{n % 2}/{n}", names[0]: b"%d" % n, names[1]: n % 3, "more.npy": b"?"})
    theirs = [(one[names[0]], int(one[names[1]])) for one in webdataset.WebDataset(str(file), shardshuffle=False)]
    ours = opened(file, val=False).train
    assert [(ours.read(n), label) for n, label in enumerate(ours.labels)] == theirs and len(theirs) == 9
