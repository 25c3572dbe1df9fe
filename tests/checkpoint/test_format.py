import zipfile
import zlib

import pytest
import torch

from common.base.errors import UserError
from common.checkpoint.store import DamagedCheckpoint, read_checkpoint, write_checkpoint


def write(path, **content):
    with path.open("wb") as file:
        write_checkpoint(file, content)
    return path


def test_the_file_is_as_documented(tmp_path):
    path = write(tmp_path / "c.pt", x=torch.arange(3))
    assert torch.load(path, weights_only=True)["x"].tolist() == read_checkpoint(path)["x"].tolist() == [0, 1, 2]
    with zipfile.ZipFile(path) as archive:
        assert archive.comment == b"crc32=%08x" % zlib.crc32(path.read_bytes()[:-16])


def test_every_flipped_byte_and_every_cut_is_caught(tmp_path):
    path = write(tmp_path / "c.pt", x=torch.arange(3))
    whole = path.read_bytes()
    for position in range(len(whole)):
        for damaged in (whole[:position], whole[:position] + bytes([whole[position] ^ 1]) + whole[position + 1 :]):
            path.write_bytes(damaged)
            with pytest.raises(DamagedCheckpoint):
                read_checkpoint(path)


def test_a_newer_format_is_refused_rather_than_passed_over(tmp_path):
    with pytest.raises(UserError, match=r"format 99.*Update") as error:
        read_checkpoint(write(tmp_path / "c.pt", format_version=99))
    assert not isinstance(error.value, DamagedCheckpoint)
