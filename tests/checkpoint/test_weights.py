import argparse
import json
from pathlib import Path

import pytest
import torch
from torchvision import models

from common.base.errors import UserError
from common.checkpoint.weights import load_weights, read_weights
from common.models.classifiers import pretrained_weights
from common.models.tiny import tiny_net


@pytest.mark.parametrize("key", [None, "state_dict", "state", "model"])
@pytest.mark.parametrize("prefix", ["", "module.", "_orig_mod.module."])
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
