"""Two simulators behind real nginx."""

import shutil

import pytest

from tests.running import run, serving
from tests.servers.tools import ask
from tests.support import free_port, need

pytestmark = pytest.mark.slow

# Two slots and five steps of 50 ms: a replica answers 8 requests a second.
COSTS = "--max-sequences 2 --step-ms 50 --prefill-ms-per-token 0 --decode-ms-per-sequence 0"
LOAD = "--concurrency 8 --output-tokens 5 --input-tokens 16 --warmup-time 1s"
NGINX = """
daemon off; master_process off; pid nginx.pid; error_log stderr; events {}
http {
    access_log off; client_body_temp_path .; proxy_temp_path .;
    fastcgi_temp_path .; uwsgi_temp_path .; scgi_temp_path .;
    upstream load { least_conn; SERVERS }
    upstream looks { SERVERS }
    server {
        listen 127.0.0.1:PORT;
        location / { proxy_pass http://load; proxy_http_version 1.1; proxy_buffering off; }
        location /metrics { proxy_pass http://looks; }
    }
}
"""


@pytest.fixture
def fleet(simulator, tmp_path):
    """The balancer's address, and the replicas'. One has worked before, so counters differ."""
    nginx = need(shutil.which("nginx") or shutil.which("/usr/sbin/nginx"), "nginx is not installed")
    replicas, port = [simulator(COSTS), simulator(COSTS)], free_port()
    ask(f"{replicas[0].url}/v1/completions", {"prompt": "word " * 50_000, "max_tokens": 1})
    servers = " ".join(f"server 127.0.0.1:{replica.port};" for replica in replicas)
    config = tmp_path / "nginx.conf"
    config.write_text(NGINX.replace("SERVERS", servers).replace("PORT", str(port)))
    with serving([nginx, "-p", tmp_path, "-c", config], port):
        yield f"http://127.0.0.1:{port}", [replica.url for replica in replicas]


@pytest.mark.quiet
def test_a_fleet_gives_one_replicas_capacity_and_the_sum_of_its_pages(fleet, tmp_path):
    url, replicas = fleet
    pages = ",".join(f"{replica}/metrics" for replica in replicas)
    signed = run(
        f"loadtest run chat --host {url} --tested-replicas 2 --server-metrics-url {pages} {LOAD} "
        "--stage-time 5s --slo e2e_p50<5s,errors<50% --price-per-hour 3.6",
        tmp_path,
    )
    stage, verdict = signed.stage, signed.summary["verdict"]
    assert stage["requests_per_s"] == pytest.approx(16, rel=0.07)
    assert verdict["capacity_users"] == 4, verdict["reason"]
    assert stage["cost"]["per_request"] == pytest.approx(0.001 / 8, rel=0.07)
    assert (stage["telemetry"]["peak_running"], stage["telemetry"]["preemptions"]) == (4, 0)
    assert stage["telemetry"]["mean_waiting"] == pytest.approx(4, abs=1)
    assert stage["telemetry"]["mean_ttft_ms"] == pytest.approx(stage["ttft_ms"]["mean"], rel=0.1)


def test_the_balancers_own_metrics_page_gives_no_figure(fleet, tmp_path):
    mixed = run(f"loadtest run chat --host {fleet[0]} {LOAD} --stage-time 1.5s", tmp_path)
    assert mixed.stage["requests"]["ok"] > 0
    assert not any(mixed.stage["telemetry"].values())
    assert mixed.stage["memory"]["peak_kv_cache_fraction"] is None
    assert "--server-metrics-url A,B" in " ".join(mixed.summary["warnings"])
