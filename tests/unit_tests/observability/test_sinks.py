import os
import subprocess
import sys

import pytest

from forge.errors import ConfigError
from forge.observability import sinks
from forge.observability.records import RunRecords, read_metrics


def test_tensorboard_shows_a_resumed_run_once(tmp_path):
    reader = pytest.importorskip("tensorboard.backend.event_processing.event_accumulator")
    for resume_step, losses in [(None, {1: 1.0, 2: 2.0, 3: 3.0}), (1, {2: 0.5})]:
        with RunRecords(tmp_path, ["tensorboard"], resume_step) as records:
            for step, loss in losses.items():
                records.metrics({"step": step, "loss": loss, "grad_norm": None})
    events = reader.EventAccumulator(str(tmp_path / "tensorboard")).Reload()
    assert events.Tags()["scalars"] == ["loss"]
    assert [(event.step, event.value) for event in events.Scalars("loss")] == [(1, 1.0), (2, 0.5)]


def test_wandb_offline_keeps_one_run_across_a_resume(tmp_path):
    pytest.importorskip("wandb")
    (tmp_path / "config.yaml").write_text("group_size: 8")
    script = """
from forge.observability.records import RunRecords
for step in (1, 2):
    with RunRecords(".", ["wandb"], resume_step=step - 1 or None) as records:
        records.metrics({"step": step, "reward/mean": step / 8})
"""
    settings = {"MODE": "offline", "ERROR_REPORTING": "false", "CACHE_DIR": ".", "CONFIG_DIR": "."}
    environment = os.environ | {f"WANDB_{name}": value for name, value in settings.items()}
    subprocess.run([sys.executable, "-c", script], cwd=tmp_path, env=environment, check=True, timeout=120)
    logs = list(tmp_path.glob("wandb/offline-run-*/*.wandb"))
    assert {log.stem for log in logs} == {"run-" + (tmp_path / "wandb" / "run-id").read_text()}
    logged = b"".join(log.read_bytes() for log in logs)
    assert b"group_size" in logged and b"reward/mean" in logged and b"0.25" in logged


def test_a_sink_that_fails_is_turned_off_and_the_run_goes_on(tmp_path, monkeypatch, caplog):
    pytest.importorskip("tensorboard")
    monkeypatch.setattr(sinks.TensorBoard, "log", lambda *_: 1 / 0)
    with RunRecords(tmp_path, ["tensorboard"]) as records:
        records.metrics({"step": 1})
        records.metrics({"step": 2})
    assert len(read_metrics(tmp_path)) == 2 and caplog.text.count("tensorboard failed and is now off") == 1


def test_a_missing_dashboard_is_refused_before_anything_is_erased(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "wandb", None)
    with RunRecords(tmp_path) as records:
        records.metrics({"step": 1})
    with pytest.raises(ConfigError, match="pip install 'wandb"), RunRecords(tmp_path, ["wandb"]):
        pass
    assert len(read_metrics(tmp_path)) == 1
