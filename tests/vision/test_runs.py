"""Whole runs of the image scenarios, on tiny models with known answers."""

import dataclasses
import itertools
import time
from collections import Counter

import pytest

from loadtest.config.settings import parse_settings
from loadtest.runs.records import Stage
from loadtest.workload.patterns import CAMERAS, Share
from servers.vision import model
from servers.vision.options import Options
from tests.running import SHORT, run
from tests.vision import detectors
from tests.vision.helpers import plain, serving


def url(client):
    return f"http://127.0.0.1:{client.port}"


def test_accuracy_counts_each_image_once_whatever_the_load_sent(colours, tmp_path):
    for number in range(7):
        (tmp_path / f"{number}.png").write_bytes(plain("red" if number < 3 else "blue"))
    rows = [f"{number}.png,red,{'north' if number < 4 else 'south'}" for number in range(7)]
    (tmp_path / "set.csv").write_text("\n".join(["path,label,region", *rows]))
    command = f"loadtest run vision --host {url(colours)} --dataset set.csv --rate 5 {SHORT}"
    stage = run(command, tmp_path).stage
    accuracy = stage["accuracy"]
    assert (accuracy["correct"], accuracy["graded"]) == (3, 7)
    assert accuracy["interval"] == pytest.approx([0.099, 0.816], abs=1e-3)
    assert accuracy["by"]["class"]["red"]["false_negatives"] == 4
    assert accuracy["by"]["region"]["north"]["share"] == 0.75
    assert stage["under_load"]["answers"] > 0 == stage["under_load"]["changed_answers"]


@pytest.mark.slow
def test_a_launched_detector_records_its_size_its_starts_and_its_map(tmp_path):
    brick = (100, 20, 280, 180)
    detectors.yolo(tmp_path, size="[640, 640]")
    detectors.coco_set(tmp_path / "set", [(brick, brick), (brick, None)])
    command = f"loadtest run vision --model yolo.onnx --dataset set -u 1 {SHORT}"
    first, second = (run(command, tmp_path, out=name).summary for name in ("first", "second"))
    assert first["server"]["settings"]["resolution"] == "640x640"
    assert [one["server"]["cold_start_cached"] for one in (first, second)] == [False, True]
    assert first["detection"]["by_class"]["Brick"]["false_positives"] == 1
    assert first["stages"][-1]["telemetry"]["cpu_cores"] > 0


def test_each_camera_keeps_its_own_clock_across_workers():
    settings = parse_settings({"fps": "30", "frame-stride": "3"})
    stage = Stage(concurrency=5, seconds=60, warmup_s=0)

    def frames(*share):
        due = (
            (s.at_s, s.sender) for s in CAMERAS.starts(Share(stage, settings, 1, 0, None, *share))
        )
        return list(itertools.takewhile(lambda frame: frame[0] < 60, due))

    assert frames() == sorted(frames(0, 2) + frames(1, 2))
    counts = Counter(camera for _, camera in frames())
    assert counts.total() == pytest.approx(5 * 600, abs=3)
    assert len(set(counts.values())) == 5 and all(abs(n - 600) <= 6 for n in counts.values())


@pytest.mark.slow
@pytest.mark.quiet
def test_cameras_are_signed_for_as_long_as_they_drop_no_frames(colour_file, tmp_path):
    loaded = model.load(Options(model=colour_file, max_batch=1))

    class FortyASecond:
        get_outputs = loaded.session.get_outputs

        def run(self, *arguments):
            time.sleep(0.025)
            return loaded.session.run(*arguments)

    with serving(colour_file, dataclasses.replace(loaded, session=FortyASecond())) as client:
        result = run(
            f"loadtest run cameras --host {url(client)} --concurrency 2,16 --fps 10 "
            "--frame-stride 2 --slo 'dropped<20%' --stage-time 4s --warmup-time 0.5s "
            "--price-per-hour 1",
            tmp_path,
        )
    few, many = (stage["frames"] for stage in result.stages)
    assert few["due"] == few["answered"] == pytest.approx(40, abs=2) and not few["dropped"]
    assert many["due"] == many["answered"] + many["dropped"] == pytest.approx(320, abs=6)
    assert 80 < many["answered"] < 180
    verdict = result.summary["verdict"]
    assert (verdict["result"], verdict["limiting"]) == ("pass", "dropped<20%")
    assert verdict["cameras"]["per_replica"] == 2
    assert verdict["cameras"]["cost_per_camera_month"] == pytest.approx(730 / 2)
    assert verdict["capacity_upper_rps"] == pytest.approx(80, rel=0.02)


@pytest.mark.slow
def test_spike_and_soak_send_images(colours, tmp_path):
    flags = f"--host {url(colours)} --rate 10 --stage-time 4s --warmup-time 0.5s"
    burst = "--spike-rate 60 --spike-time 1s"
    spike = run(f"loadtest run vision_spike {flags} {burst}", tmp_path, out="spike").stage
    assert spike["images_per_s"] > 15 and spike["recovery"]["burst"]["rate"] == 60
    soak = run(f"loadtest run vision_soak {flags}", tmp_path, out="soak")
    assert soak.summary["pattern"] == "soak" and soak.stage["images_per_s"] > 5
