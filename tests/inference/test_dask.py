"""Inference on a local Dask cluster of worker processes."""

import os
import signal
import threading
import time

import pytest
from distributed import Client, LocalCluster

from pytest_detgate import DetgateError, Model, evaluate
from pytest_detgate.conditions import noise
from pytest_detgate.inference import dask
from tests.support.datasets import DETECTIONS, TRAYS_DATA, TRAYS_WEIGHTS
from tests.support.oracles import get_per_image_counts

pytestmark = pytest.mark.xdist_group("dask")  # Only one xdist worker starts the cluster.


@pytest.fixture(scope="module")
def scheduler(tmp_path_factory):
    options = {"host": "127.0.0.1", "dashboard_address": None, "local_directory": str(tmp_path_factory.mktemp("dask"))}
    with LocalCluster(n_workers=2, threads_per_worker=1, memory_limit=0, **options) as cluster:
        yield cluster.scheduler_address


@pytest.mark.torch
def test_dask_without_shared_disk_matches_local_counts_and_cache(scheduler, tmp_path):
    def forbid_client_files():
        import sys

        def check_open(event, args):
            if event == "open" and "example_project" in str(args[0]) and os.environ.get("FORBID"):
                raise RuntimeError("a worker opened the caller's file")

        os.environ["FORBID"] = "1"
        sys.addaudithook(check_open)

    with Client(scheduler, set_as_default=False) as client:
        client.run(forbid_client_files)
    local, remote = (
        evaluate(TRAYS_WEIGHTS, TRAYS_DATA),
        evaluate(TRAYS_WEIGHTS, TRAYS_DATA, scheduler=scheduler, cache_dir=tmp_path),
    )
    assert get_per_image_counts(remote) == get_per_image_counts(local)
    assert (
        get_per_image_counts(remote.under(noise(20)))
        == get_per_image_counts(local.under(noise(20)))
        != get_per_image_counts(local)
    )
    assert remote.info.engine == "torch on 2 Dask workers (24 images run)"
    assert "24 cached" in evaluate(TRAYS_WEIGHTS, TRAYS_DATA, cache_dir=tmp_path).info.engine


@pytest.mark.torch
def test_dask_screws_dataset_matches_local_counts(scheduler, screws):
    arguments = screws / "yolo11n-screws.pt", screws / "data.yaml"
    assert get_per_image_counts(evaluate(*arguments, scheduler=scheduler, engine="onnx")) == get_per_image_counts(
        evaluate(*arguments)
    )


def test_dask_killed_worker_run_completes(scheduler, data, tmp_path):
    def detect(image, detections=DETECTIONS, marker_path=tmp_path / "killed"):
        if image[0, 0, 0] == 2 and not marker_path.exists():
            marker_path.touch()
            time.sleep(0.2)
            os.kill(os.getpid(), signal.SIGKILL)
        return detections[image[0, 0, 0]]

    assert evaluate(detect, data, scheduler=scheduler).counts() == (5, 2, 2)
    assert (tmp_path / "killed").exists()


def test_dask_worker_error_keeps_cause(scheduler, data):
    with pytest.raises(DetgateError, match=r"ZeroDivisionError on \w+/\w.png"):
        evaluate(lambda image: 1 / 0, data, scheduler=scheduler)
    with pytest.raises(DetgateError, match="A Dask worker has numpy"):
        dask._validate_versions({"numpy": "0.1"})


def test_dask_unreachable_scheduler_raises_and_closes_client(data, monkeypatch):
    monkeypatch.setattr(dask, "CONNECT_TIMEOUT_SECONDS", 1)
    threads = set(threading.enumerate())
    with pytest.raises(DetgateError, match="cannot be reached"):
        evaluate(lambda image: [], data, scheduler="nonsense://address")
    assert [thread for thread in set(threading.enumerate()) - threads if thread.name == "IO loop"] == []


@pytest.mark.parametrize("model_type", ["callable", pytest.param("yolo", marks=pytest.mark.torch)])
def test_dask_unpicklable_model_raises(scheduler, data, model_type):
    lock = threading.Lock()
    model = lambda image: lock.locked() or []  # noqa: E731
    if model_type == "yolo":
        from ultralytics import YOLO

        model = YOLO(TRAYS_WEIGHTS)
        model.lock = lock
    with pytest.raises(DetgateError, match="cannot be pickled for Dask"):
        evaluate(model, data, scheduler=scheduler)


def test_dask_cluster_without_workers_raises(data, monkeypatch):
    monkeypatch.setattr(dask, "WORKER_TIMEOUT_SECONDS", 0.2)
    options = {"host": "127.0.0.1", "dashboard_address": None, "processes": False, "protocol": "tcp://"}
    with LocalCluster(n_workers=0, **options) as cluster, pytest.raises(DetgateError, match="has no workers"):
        evaluate(lambda image: [], data, scheduler=cluster.scheduler_address)


def test_dask_callable_with_cache_key_is_cached(scheduler, data, tmp_path):
    models = [Model(lambda image: [("bolt", 0.9, (5, 10, 35, 40))], cache_key=cache_key) for cache_key in (1, 1, 2)]
    engines = [evaluate(model, data, scheduler=scheduler, cache_dir=tmp_path).info.engine for model in models]
    assert [engine.partition("(")[2] for engine in engines] == ["4 images run)", "4 cached)", "4 images run)"]
