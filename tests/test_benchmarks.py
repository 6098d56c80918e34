import functools
import json

import pytest

from benchmarks import device


def test_device_benchmark_records_every_job_and_the_hardware(tmp_path, monkeypatch):
    monkeypatch.setattr(device, "time_call", functools.partial(device.time_call, repeats=1))
    monkeypatch.setattr(device, "GRIDS", [(6, 10)])
    monkeypatch.setattr(device, "LAYERS", (2,))
    monkeypatch.setattr(device, "LEARNERS", device.LEARNERS[:1])
    monkeypatch.setattr(device, "TARGET_COUNT", 20)
    device.main(tmp_path, scale=0.001, shapes=["2x2"])
    report = json.loads((tmp_path / "device.json").read_text())
    jobs = {record["job"].split(",")[0] for record in report["results"]}
    assert jobs >= {"sample", "closed_form", "gls", "mle", "γ sweep", "defend", "Optimistic"}
    assert report["hardware"]["device"]
    assert (tmp_path / "device.png").read_bytes().startswith(b"\x89PNG")


def test_device_benchmark_saves_the_records_before_a_failure(tmp_path, monkeypatch):
    def fail_after_one_record(*_):
        yield {"job": "first"}
        raise MemoryError

    monkeypatch.setattr(device, "measure_estimators", fail_after_one_record)
    with pytest.raises(MemoryError):
        device.main(tmp_path)
    assert json.loads((tmp_path / "device.json").read_text())["results"] == [{"job": "first"}]
