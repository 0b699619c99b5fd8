import pytest

from loadtest.telemetry.combine import Combiner
from loadtest.telemetry.pages import read_server_page
from loadtest.telemetry.reading import Reading, failure
from loadtest.telemetry.replicas import trusted
from servers import registry

DOWN, LATE = failure("down"), Reading(failed=True, late=True)


def page(preemptions, started=None, running=1, kv=0.5):
    text = f"vllm:num_preemptions_total {preemptions}\nvllm:num_requests_running {running}\n"
    text += f"vllm:kv_cache_usage_perc {kv}\n"
    text += f"process_start_time_seconds {started}\n" if started else ""
    return read_server_page(text, registry.find("vllm"), "m")


def run(*moments):
    combiner = Combiner()
    pages = [each if isinstance(each, list) else [each] for each in moments]
    return trusted([combiner.sample(0, None, None, each, []) for each in pages])


def counted(samples):
    return [sample.values.get("preemptions") for sample in samples]


def test_replicas_add_up_and_the_fullest_cache_counts():
    (sample,) = run([page(40, running=2, kv=0.3), page(900, running=5, kv=0.8)])
    assert sample.values == {"preemptions": 940, "running": 7, "kv_cache_fraction": 0.8}


def test_one_replica_missing_is_a_gap_and_its_restart_adds_only_what_is_new():
    samples = run([page(40, 1), page(900, 2)], [page(41, 1), DOWN], [page(42, 1), page(3, 99)])
    assert counted(samples) == [940, None, 945]


@pytest.mark.parametrize(
    "moments",
    [
        [page(40), page(900), page(40), page(900)],
        [page(900), page(900), page(40)],
        [page(40, 1), page(40, 1), page(900, 2)],
        [page(900), LATE, page(40)],
    ],
)
def test_counters_that_jump_give_no_figure_even_before_the_jump_shows(moments):
    samples = run(*moments)
    assert not any(sample.values.keys() & {"preemptions", "running"} for sample in samples)
    assert "--server-metrics-url A,B" in samples[-1].problems[0]
