import contextlib
import json
import os
import runpy
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest

from loadtest.telemetry import monitor, nvml
from loadtest.telemetry.combine import Combiner
from loadtest.telemetry.memory import Tree
from servers.errors import SetupError
from tests.servers.tools import sample_where

FAKE = Path(__file__).with_name("fake_nvml")
ROOT = Path(__file__).parents[2]
OURS, THEIRS = os.getpid(), os.getppid()
THREE_GPUS = [
    {"processes": [[OURS, 1000], [THEIRS, 8000]]},
    {"processes": [[THEIRS, 9000]]},
    {"processes": [[OURS, 500]]},
]
OUR_SHARE = {
    "gpu_memory_bytes": 1500,
    "gpu_memory_total_bytes": 2e10,
    "gpu_utilisation": 0.5,
    "gpu_power_watts": 300,
    "gpu_energy_joules": 0,
}


@pytest.fixture
def gpus(monkeypatch):
    """Sets the GPUs that this process and its children see."""
    monkeypatch.setattr(nvml, "pynvml", SimpleNamespace(**runpy.run_path(FAKE / "pynvml.py")))
    monkeypatch.setenv("PYTHONPATH", str(FAKE), prepend=os.pathsep)
    return lambda listed: monkeypatch.setenv("FAKE_GPUS", json.dumps(listed))


def look(pid=OURS, named=()):
    return Combiner(named).sample(0, None, nvml.Nvml(pid and Tree(pid), named).read(), [], [])


@contextlib.contextmanager
def monitoring(*args):
    code = "import sys; from loadtest.telemetry.monitor import main; sys.exit(main(sys.argv[1:]))"
    argv = [sys.executable, "-c", code, "--port", "0", *args]
    with subprocess.Popen(argv, stdout=subprocess.PIPE, text=True) as process:
        try:
            yield process.stdout.readline().split()[1]
        finally:
            process.terminate()


def test_the_sampler_counts_only_the_servers_gpus_and_its_memory_on_them(gpus):
    gpus(THREE_GPUS)
    sample = sample_where(lambda sample: not sample.problems, pid=OURS)
    assert sample.values.pop("rss_bytes") > 0 and sample.values.pop("cpu_seconds") > 0
    assert (sample.values, sample.gpus) == (OUR_SHARE, ["Fake 0", "Fake 2"])


def test_no_gpu_is_no_problem(gpus):
    assert (look().values, look().problems) == ({}, [])


@pytest.mark.parametrize("listed", [[[THEIRS, 9000]], [], [[OURS, None]], [[OURS, 0]]])
def test_in_a_container_the_whole_device_is_read_and_labelled(gpus, monkeypatch, listed):
    monkeypatch.setattr(nvml, "_in_container", lambda: True)
    gpus([{"processes": [], "used": 10**6}, {"processes": listed}])
    assert (look().values["gpu_memory_bytes"], look().gpus) == (9e9, ["Fake 1"])
    assert look().problems == [nvml.WHOLE_DEVICE]


def test_on_the_host_another_programs_gpu_is_not_the_servers(gpus, monkeypatch):
    monkeypatch.setattr(nvml, "_in_container", lambda: False)
    gpus([{"processes": [[THEIRS, 9000]]}])
    assert (look().values, look().problems) == ({}, [])


def test_under_mig_memory_comes_from_the_instances(gpus, monkeypatch):
    monkeypatch.setattr(nvml, "_in_container", lambda: False)
    parent = {"fails": ["memory", "processes", "utilisation"]}
    gpus([parent | {"mig": [None, {"fails": ["processes"], "used": 3e9}]}])
    assert look().values["gpu_memory_bytes"] == 3e9 and "gpu_utilisation" not in look().values
    assert nvml.WHOLE_DEVICE in look().problems
    gpus([parent | {"mig": [{"processes": [[OURS, 2e9]]}, {"processes": [[THEIRS, 1e9]]}]}])
    assert look().values["gpu_memory_bytes"] == 2e9 and nvml.WHOLE_DEVICE not in look().problems


def test_named_gpus_are_read_where_the_server_is_not_seen(gpus):
    gpus(THREE_GPUS)
    assert look(named=["1"]).gpus == ["Fake 1"]
    assert look(named=["7"]).values == {}
    assert "Choose among: 0, 1, 2" in " ".join(look(named=["7"]).problems)


@pytest.mark.parametrize(
    ("gpu", "missing"),
    [
        ({"processes": [[OURS, 1]], "fails": ["utilisation"]}, "gpu_utilisation"),
        ({"processes": [[OURS, 1]], "fails": ["energy"]}, "gpu_energy_joules"),
    ],
)
def test_a_call_that_fails_loses_only_its_own_figure(gpus, gpu, missing):
    gpus([gpu])
    assert set(OUR_SHARE) - set(look().values) == {missing}
    assert len(look().problems) == 1


def test_a_lost_gpu_gives_no_partial_total(gpus):
    gpus([{"processes": [[OURS, 1]]}, {"fails": ["handle"]}])
    assert look().values == {} and "GPU 1" in look().problems[0]


def test_without_a_process_every_gpu_counts_whole(gpus):
    gpus(THREE_GPUS)
    assert look(None).values["gpu_memory_bytes"] == 27e9


def test_the_monitors_page_is_read_back(gpus):
    gpus(THREE_GPUS)
    with monitoring("--pid", str(OURS)) as url:
        sample = sample_where(lambda sample: sample.values, gpu_urls=[url])
    assert sample.values.pop("rss_bytes") > 10e6
    assert (sample.values, sample.gpus) == (OUR_SHARE, ["Fake 0", "Fake 2"])


def test_the_monitor_serves_memory_on_a_machine_without_a_gpu(gpus):
    with monitoring("--pid", str(OURS)) as url:
        assert list(sample_where(lambda s: s.values, gpu_urls=[url]).values) == ["rss_bytes"]


@pytest.mark.parametrize(("args", "text"), [([], "no NVIDIA GPU"), (["--pid=-5"], "No process")])
def test_a_monitor_with_nothing_to_read_is_refused(gpus, args, text):
    with pytest.raises(SetupError, match=text):
        monitor.main(args)


@pytest.mark.parametrize(("mib", "agrees"), [(1024, True), (1100, False)])
def test_gpu_check_holds_our_readings_against_nvidia_smis(gpus, mib, agrees):
    gpus([{"processes": [[OURS, 2**30]]}])
    answers = {
        "--query-gpu": [["GPU-0", "8000", f"{10**10 / 2**20:.0f}", "[N/A]", "150.00"]],
        "--query-compute-apps": [[str(THEIRS), "5"], [str(OURS), str(mib)]],
    }
    check = runpy.run_path(ROOT / "benchmarks" / "gpu_check.py")
    check["looks"].__globals__.update(
        smi=lambda query: answers[query.partition("=")[0]], LOOKS=4, INTERVAL_S=0.01
    )
    seen = list(check["looks"]("0", OURS))
    for sample, _ in seen:
        sample.values["gpu_energy_joules"] = 150 * sample.at_s
    lines, agreed = check["compare"](seen)
    assert agreed == agrees and "not checked" in lines[2]


@pytest.mark.gpu
def test_a_real_gpu_agrees_with_nvidia_smi():
    sample = look(None, named=["0"])
    if not sample.gpus:
        pytest.skip("needs an NVIDIA GPU")
    query = ["nvidia-smi", "-i", "0", "--query-gpu=memory.total", "--format=csv,noheader,nounits"]
    total_mib = sum(map(float, subprocess.check_output(query, text=True).split()))
    assert sample.values["gpu_memory_total_bytes"] == pytest.approx(total_mib * 2**20, rel=0.01)
    assert 0 <= sample.values["gpu_utilisation"] <= 1
