"""With the real client, in its offline mode."""

import json
import os
import signal
from pathlib import Path

import pytest

from tests.helpers import children, events, only_error, start, train

records = pytest.importorskip("wandb.proto.wandb_internal_pb2")

FLAGS = ["--wandb", "-j", 0, "-b", 8, "--iters", 4, "-p", 1]
BLOCK = 32768  # of LevelDB's log format, in which the client keeps its record


@pytest.fixture(autouse=True)
def offline(monkeypatch, tmp_path):
    for name, value in {"MODE": "offline", "ERROR_REPORTING": "false", "CACHE_DIR": tmp_path / "cache"}.items():
        monkeypatch.setenv(f"WANDB_{name}", str(value))


def read_record(file):
    content, place, parts = file.read_bytes(), 7, b""
    while place < len(content):
        if (left := -place % BLOCK) < 7:
            place += left
        size, kind = int.from_bytes(content[place + 4 : place + 6], "little"), content[place + 6]
        parts, place = parts + content[place + 7 : place + 7 + size], place + 7 + size
        if kind in (1, 4):  # a whole record, or its last part
            yield records.Record.FromString(parts)
            parts = b""


def rows_sent(folder):
    """Those of all records with the run's id."""
    run_id, rows = (folder / "wandb-id").read_text(), []
    for file in folder.glob(f"wandb/offline-run-*/run-{run_id}.wandb"):
        for history in (record.history for record in read_record(file) if record.HasField("history")):
            row = {item.key or "/".join(item.nested_key): json.loads(item.value_json) for item in history.item}
            rows.append({"_step": history.step.num} | row)
    return rows


def assert_follows_the_log(folder):
    rows = rows_sent(folder)
    for event, name in (("train", "loss"), ("val", "top1")):
        sent = [(row["_step"], row[key]) for row in rows if (key := f"{event}/{name}") in row]
        assert sent == [(line["global_step"], line[name]) for line in events(folder, event)]
    assert len({row["_step"] for row in rows}) == len(rows)


def test_one_run_through_a_stop_and_a_kill_and_another_after_a_rollback(few_images, tmp_path):
    folder, flags = tmp_path / "run", [*FLAGS, "--epochs", 6, "--keep-checkpoints"]
    train(few_images, folder, *flags, "--max-steps", 4, ranks=2)  # before the validation of the same step
    run_id = (folder / "wandb-id").read_text()
    assert [row["_step"] for row in rows_sent(folder)] == [1, 2, 3]
    job = start(few_images, folder, *flags, ranks=2)
    assert job.wait_until(lambda: len(events(folder, "train")) > 10)
    job.send(signal.SIGKILL)
    job.wait()
    train(few_images, folder, *flags, ranks=2)
    assert (folder / "wandb-id").read_text() == run_id and len(rows_sent(folder)) == 24
    assert_follows_the_log(folder)

    train(few_images, folder, *flags, "--resume", min((folder / "checkpoints").iterdir()))
    assert (folder / "wandb-id").read_text() != run_id and len([*folder.glob("wandb/offline-run-*")]) == 2
    assert_follows_the_log(folder)


def test_the_run_saves_when_a_signal_has_ended_the_client(few_images, tmp_path):
    job = start(few_images, tmp_path, *FLAGS, "--epochs", 9999)
    assert job.wait_until(lambda: events(tmp_path, "val"))
    for child in children(job.processes[0].pid):
        if "wandb-core" in Path(f"/proc/{child}/cmdline").read_text():
            os.kill(child, signal.SIGKILL)
    assert job.wait_until(lambda: "wandb has stopped" in job.output, 60)
    job.send(signal.SIGTERM)
    assert "Stopped by SIGTERM and saved" in job.stopped_by(signal.SIGTERM)


def test_a_client_that_cannot_start_gives_one_message(few_images, tmp_path, monkeypatch):
    monkeypatch.setenv("WANDB_PROJECT", "a/b")
    assert "--wandb cannot start" in only_error(start(few_images, tmp_path, *FLAGS))
