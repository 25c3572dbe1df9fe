import argparse
import hashlib
import json
import re
import shutil
from collections import defaultdict
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torchvision import models

from common.base.errors import UserError
from common.checkpoint.weights import load_weights, published_version, read_weights
from common.models.classifiers import pretrained_weights
from common.models.zoo import tiny_net


@pytest.mark.parametrize("key", [None, "state_dict", "state", "model", "model_state_dict", "net", "any_name"])
@pytest.mark.parametrize("prefix", ["", "module.", "_orig_mod.module.", "model.", "net._orig_mod."])
def test_other_scripts_checkpoints(tmp_path, key, prefix):
    source, model = tiny_net(4), tiny_net(4)
    state = {prefix + name: value for name, value in source.state_dict().items()}
    torch.save({key: state, "epoch": 3, "args": argparse.Namespace(lr=1)} if key else state, tmp_path / "w.pth")
    load_weights(model, read_weights(tmp_path / "w.pth"), "w")
    torch.testing.assert_close(model.state_dict(), source.state_dict())


def test_safetensors(tmp_path):
    values = torch.arange(6.0).view(2, 3)
    header = json.dumps({"__metadata__": {}, "w": {"dtype": "F32", "shape": [2, 3], "data_offsets": [0, 24]}}).encode()
    (tmp_path / "m.safetensors").write_bytes(len(header).to_bytes(8, "little") + header + values.numpy().tobytes())
    torch.testing.assert_close(read_weights(tmp_path / "m.safetensors"), {"w": values})


def test_only_the_head_may_differ(caplog):
    source, model = tiny_net(4), tiny_net(9)
    head = model[-1].weight.clone()
    load_weights(model, source.state_dict(), "w")
    assert torch.equal(model[0].weight, source[0].weight) and torch.equal(model[-1].weight, head)
    assert "initialised afresh" in caplog.text
    with pytest.raises(UserError, match=r"another model \(missing: 1.running_mean"):
        load_weights(model, tiny_net(9, batch_norm=False).state_dict(), "w")


class LeavesAMark:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return Path.touch, (self.path,)


def test_objects_are_never_unpickled(tmp_path):
    torch.save({"model": LeavesAMark(tmp_path / "mark")}, tmp_path / "w.pt")
    with pytest.raises(UserError, match="never unpickled"):
        read_weights(tmp_path / "w.pt")
    assert not (tmp_path / "mark").exists()


def test_pretrained_weights_come_from_torchs_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("TORCH_HOME", str(tmp_path))
    monkeypatch.setenv("https_proxy", "http://127.0.0.1:9")  # nothing listens there, so no download can start
    monkeypatch.setenv("no_proxy", "")
    with pytest.raises(UserError, match=r"Cannot download .*--init-from"):
        pretrained_weights("squeezenet1_1")
    state = models.squeezenet1_1().state_dict()
    torch.save(state, tmp_path / "hub/checkpoints" / models.SqueezeNet1_1_Weights.IMAGENET1K_V1.url.split("/")[-1])
    torch.testing.assert_close(pretrained_weights("squeezenet1_1"), state)


class Config(dict):
    pass


class MakesAFile:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return open, (str(self.path), "w")


def test_what_lies_beside_the_weights_is_passed_over_and_never_run(tmp_path):
    source = tiny_net(4)
    optimizer = torch.optim.Adam(source.parameters())
    source(torch.randn(2, 3, 16, 16)).sum().backward()
    optimizer.step()
    checkpoint = {
        "weights": source.state_dict(),
        "optimizer": optimizer.state_dict(),
        "state": {"epoch": 3},
        "model": source,
        "best": np.float64(71.2),
        "generators": [np.random.get_state(), np.random.default_rng(0)],
        "rng": torch.get_rng_state(),
        "args": argparse.Namespace(out=Path("x")),
        "config": Config(lr=1, history=defaultdict(list, loss=[1.0])),
        "log": MakesAFile(tmp_path / "mark"),
    }
    torch.save(checkpoint, tmp_path / "w.pt")
    torch.testing.assert_close(read_weights(tmp_path / "w.pt"), source.state_dict())
    assert not (tmp_path / "mark").exists()


def test_a_checkpoint_in_torchs_old_format(tmp_path):
    checkpoint = {"model": tiny_net(4).state_dict(), "best": np.float32(1), "args": argparse.Namespace(lr=1)}
    torch.save(checkpoint, tmp_path / "w.pt", _use_new_zipfile_serialization=False)
    torch.testing.assert_close(read_weights(tmp_path / "w.pt"), checkpoint["model"])


def test_an_averaged_model(tmp_path):
    averaged = torch.optim.swa_utils.AveragedModel(tiny_net(4))
    torch.save(averaged.state_dict(), tmp_path / "w.pt")
    torch.testing.assert_close(read_weights(tmp_path / "w.pt"), averaged.module.state_dict())


def test_of_two_models_none_is_guessed(tmp_path, caplog):
    pair, model = torch.nn.ModuleDict({"teacher": tiny_net(4), "student": tiny_net(4)}), tiny_net(4)
    torch.save({name: part.state_dict() for name, part in pair.items()}, tmp_path / "w.pt")
    with pytest.raises(UserError, match=r"several sets of weights \(teacher, student"):
        read_weights(tmp_path / "w.pt")
    with pytest.raises(UserError, match=r"several times \(under 'teacher.', 'student.'"):
        load_weights(model, pair.state_dict(), "w")
    pair["model"] = tiny_net(4)
    load_weights(model, pair.state_dict(), "w")
    assert torch.equal(model[0].weight, pair["model"][0].weight) and "and not teacher." in caplog.text


@pytest.mark.parametrize("head", [torch.nn.Identity(), tiny_net(9)[-1], torch.nn.Sequential(tiny_net(4)[-1])])
def test_another_head_or_none_is_an_error_where_it_is_required(head, caplog):
    source, model = tiny_net(4), tiny_net(4)
    load_weights(model, source.state_dict(), "w", require_head=True)
    source = torch.nn.Sequential(*tiny_net(4)[:-1], head)
    with pytest.raises(UserError, match=r"The head .* would score by chance"):
        load_weights(model, source.state_dict(), "w", require_head=True)
    load_weights(model, source.state_dict(), "w")
    assert torch.equal(model[0].weight, source[0].weight) and "initialised afresh" in caplog.text


DTYPES = [torch.bool, torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64, torch.half, torch.bfloat16]


@given(st.lists(st.tuples(st.sampled_from(DTYPES), st.lists(st.integers(0, 3), max_size=3)), min_size=1, max_size=4))
def test_safetensors_equal_the_librarys(tmp_path_factory, kinds):
    file, generator = tmp_path_factory.mktemp("weights") / "m.safetensors", torch.Generator().manual_seed(0)
    state = {
        f"w{number}": torch.randint(-3, 4, shape, generator=generator).to(dtype)
        for number, (dtype, shape) in enumerate(kinds)
    }
    pytest.importorskip("safetensors.torch").save_file(state, file)
    torch.testing.assert_close(read_weights(file), state, rtol=0, atol=0)


@pytest.mark.parametrize(
    ("build", "pattern", "old_name"),
    [
        (lambda: models.DenseNet(4, (2, 2), 8), r"(layer\d\.(?:norm|conv))(\d)", lambda at: f"{at[1]}.{at[2]}"),
        (
            lambda: models.VisionTransformer(8, 4, 1, 1, 8, 8),
            r"mlp\.(\d)",
            lambda at: f"mlp.linear_{1 + (at[1] > '0')}",
        ),
    ],
    ids=["densenet", "vit"],
)
def test_the_old_names_in_torchvisions_files(tmp_path, build, pattern, old_name):
    state, model = build().state_dict(), build()
    old = {re.sub(pattern, old_name, name): value for name, value in state.items() if "num_batches" not in name}
    assert old.keys() - state.keys()
    torch.save(old, tmp_path / "w.pth")
    load_weights(model, read_weights(tmp_path / "w.pth"), "w", require_head=True)
    torch.testing.assert_close(model.state_dict(), state)


def test_a_file_of_torchvisions_is_known_by_its_name_or_its_checksum(tmp_path, monkeypatch):
    version = models.ResNet50_Weights.IMAGENET1K_V2
    (file := tmp_path / version.url.rpartition("/")[2]).write_bytes(b"weights")
    renamed = shutil.copy(file, tmp_path / "renamed.pth")
    assert published_version(file, "resnet50") is version
    assert published_version(renamed, "resnet50") is published_version(file, "tiny") is None
    monkeypatch.setattr(version.value, "url", f"models/resnet50-{hashlib.sha256(b'weights').hexdigest()[:8]}.pth")
    assert published_version(renamed, "resnet50") is version
