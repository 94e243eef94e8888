"""Batching, on a CPU session that is given a preferred batch size, as a GPU session has."""

import json

import cv2
import numpy as np
import pytest

from segrun import Result, Segmenter
from segrun.pipeline.predict import Predictor
from segrun.processes.worker import WorkerProcess
from segrun.serve.limits import Limits, PayloadTooLargeError
from segrun.serve.metrics import Metrics
from segrun.serve.schema import ResponseOptions
from segrun.serve.workers import SegmentTask, WorkerPool
from tests.support import SCENE, assert_same_instances, write_boxes_graph


@pytest.mark.parametrize(
    ("max_pixel_count", "expected_batch_count", "process_count"),
    [(10**7, 3, 0), (500_000, 8, 0), (10**7, 3, 1)],
)
def test_queued_requests_share_batches(
    sample, model, scene, monkeypatch, max_pixel_count, expected_batch_count, process_count
):
    images = (np.roll(scene, 50 * index, axis=1) for index in range(8))
    files = [cv2.imencode(".jpg", image)[1].tobytes() for image in images]
    files[1] = files[1][:9000]
    thresholds = [0.25, 0.25, 0.9, 0.25, 0.25, 0.9, 0.25, 0.25]
    batching_model = Segmenter(sample, "cpu", threads=1)
    monkeypatch.setattr(Predictor, "preferred_batch_size", 4)
    tasks = [
        SegmentTask(file, "", batching_model.create_pipeline(conf=conf), ResponseOptions())
        for file, conf in zip(files, thresholds, strict=True)
    ]

    metrics = Metrics(model.names.values())
    limits = Limits(max_pixel_count=max_pixel_count)
    processes = [WorkerProcess(batching_model) for _ in range(process_count)]
    pool = WorkerPool(batching_model.create_pipeline(), limits, metrics, processes)
    pool.warm_up()
    pool.submit(*tasks)
    pool.shutdown()

    assert metrics.registry.get_sample_value("segserve_batch_size_count") == expected_batch_count
    responses = [task.response.result() for task in tasks]
    assert [response.status_code for response in responses] == [200, 400, *[200] * 6]
    for index in (0, *range(2, 8)):
        expected = model(files[index], conf=thresholds[index]).to_dict()
        actual = json.loads(responses[index].body)
        assert_same_instances(Result.from_dict(actual), Result.from_dict(expected))


def test_a_batch_whose_worker_process_dies_is_retried(sample, monkeypatch):
    model = Segmenter(sample, "cpu", threads=1, imgsz=64)
    monkeypatch.setattr(Predictor, "preferred_batch_size", 4)
    process = WorkerProcess(model)
    pipeline = model.create_pipeline()
    session = pipeline.predictor.session
    run = session.run

    def kill_worker(inputs):
        session.run = run
        process._process.kill()
        return run(inputs)

    session.run = kill_worker
    tasks = [SegmentTask(SCENE.read_bytes(), "", pipeline, ResponseOptions()) for _ in range(2)]
    pool = WorkerPool(pipeline, Limits(), Metrics([]), [process])
    pool.submit(*tasks)
    pool.shutdown()
    assert session.run is run
    for task in tasks:
        assert json.loads(task.response.result().body) == model(SCENE.read_bytes()).to_dict()


def test_polygons_and_overlays_are_limited_by_box_area():
    graph = write_boxes_graph("a.onnx", [[0, 0, 64, 64]] * 2, np.ones((16, 16)), ("a", "b"))
    result = Segmenter(graph)(SCENE)
    box_area = 2 * result.image[..., 0].size
    Limits(max_pixel_count=box_area // 10).check_box_area(result)
    with pytest.raises(PayloadTooLargeError, match="Request RLE"):
        Limits(max_pixel_count=box_area // 10 - 1).check_box_area(result)
