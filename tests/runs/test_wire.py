"""The whole tool against servers that stream, fail and connect in awkward ways."""

import asyncio
import base64
import contextlib
import io
import json
import random
import socket
import ssl
import sys
import threading
from dataclasses import replace

import PIL.Image
import pytest
import trustme

from tests.running import ROOT, SHORT, run, serving
from tests.support import free_port, need
from tests.wire import quirks
from tests.wire.quirks import CASES, Case


@pytest.mark.parametrize("name", CASES)
def test_each_quirk_gives_its_right_result(name, tmp_path):
    case, port = CASES[name], free_port()
    with serving([sys.executable, ROOT / "tests/wire/quirks.py", name, port], port):
        result = run(
            f"loadtest run chat --host http://127.0.0.1:{port} --concurrency 4 {SHORT}", tmp_path
        )
    stage, counts = result.stage, result.stage["requests"]
    assert result.summary["complete"] and counts["ok"] >= 4
    if case.fails:
        assert counts["failed"] / (counts["ok"] + counts["failed"]) == pytest.approx(0.5, abs=0.2)
        assert sum(stage["errors"].values()) == counts["failed"]
    else:
        assert counts["failed"] == 0
    found = {
        "ttft_ms": stage["ttft_ms"]["p50"],
        "tpot_ms": stage["tpot_ms"]["p50"],
        "itl_max_ms": stage["itl_ms"]["p99"],
        "output_tokens": stage["output_tokens"]["mean"],
    }
    # The server's own timers are loose on a busy machine; the decoder's tests are exact.
    assert {key: found[key] for key in case.expect} == pytest.approx(case.expect, rel=0.15)
    assert stage["tokens_estimated"] == (name == "no-usage")
    assert ("ignore_eos" in str(result.summary["warnings"])) == (name == "strict-gateway")
    assert "buffer" not in str(stage["warnings"])


@contextlib.contextmanager
def gateway(case=CASES["plain"], tls=None, idle_s=None, close_after_reply=False, prefix=b""):
    """Serves one case, and yields its port and the (head, body, connection) of each request."""
    seen, loop = [], asyncio.new_event_loop()

    async def connection(reader, writer):
        with contextlib.suppress(OSError, asyncio.IncompleteReadError):
            while True:
                head = await asyncio.wait_for(reader.readuntil(b"\r\n\r\n"), idle_s)
                length = head.lower().partition(b"content-length:")[2].partition(b"\r")[0]
                body = await reader.readexactly(int(length or 0))
                if head.startswith(b"GET %s/v1/models" % prefix):
                    writer.write(quirks.json_reply(200, {"data": [{"id": "ref"}]}))
                elif head.startswith(b"POST %s/v1/" % prefix):
                    seen.append((head.decode(), json.loads(body), writer))
                    await quirks.stream(case if len(seen) > 4 else CASES["plain"], writer)
                    if close_after_reply or (case.status == 500 and len(seen) > 4):
                        await asyncio.sleep(0.005)
                        break
                else:
                    writer.write(quirks.json_reply(404, {}))
        writer.close()

    async def stop():
        server.close()
        others = asyncio.all_tasks() - {asyncio.current_task()}
        for task in others:
            task.cancel()
        await asyncio.gather(*others, return_exceptions=True)

    server = loop.run_until_complete(asyncio.start_server(connection, "127.0.0.1", 0, ssl=tls))
    thread = threading.Thread(target=loop.run_forever, daemon=True)
    thread.start()
    try:
        yield server.sockets[0].getsockname()[1], seen
    finally:
        asyncio.run_coroutine_threadsafe(stop(), loop).result(10)
        loop.call_soon_threadsafe(loop.stop)
        thread.join()
        loop.close()


def test_tls_is_verified_and_keeps_kernel_timestamps(tmp_path):
    authority, context = trustme.CA(), ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
    authority.issue_cert("localhost").configure_cert(context)
    authority.cert_pem.write_to_path(tmp_path / "ca.pem")
    with gateway(tls=context) as (port, _):
        command = f"loadtest run chat --concurrency 2 {SHORT} --host https://"
        untrusted = run(f"{command}localhost:{port}", tmp_path)
        wrong_name = run(f"{command}127.0.0.1:{port} --ca-file ca.pem", tmp_path)
        trusted = run(f"{command}localhost:{port} --ca-file ca.pem", tmp_path)
    assert untrusted.code == 2 and "--ca-file" in untrusted.text
    assert wrong_name.code == 2 and "mismatch" in wrong_name.text
    assert trusted.stage["ttft_ms"]["p50"] == pytest.approx(200, rel=0.1)
    assert trusted.stage["requests"]["failed"] == 0
    assert trusted.stage["generator"]["clock"] == ("kernel" if sys.platform == "linux" else "read")


def test_pictures_of_megabytes_arrive_whole_over_tls(tmp_path):
    authority, context = trustme.CA(), ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
    authority.issue_cert("localhost").configure_cert(context)
    authority.cert_pem.write_to_path(tmp_path / "ca.pem")
    files = [tmp_path / f"{number}.png" for number in range(2)]
    for seed, file in enumerate(files):
        PIL.Image.frombytes("L", (1000, 1000), random.Random(seed).randbytes(10**6)).save(file)
    with gateway(tls=context) as (port, seen):
        result = run(
            f"loadtest run vision_chat --host https://localhost:{port} --ca-file ca.pem -u 2 "
            f"--images . --images-per-request 2 {SHORT}",
            tmp_path,
        )
    assert result.stage["requests"]["ok"] and not result.stage["errors"]
    _, *pictures = seen[-1][1]["messages"][-1]["content"]
    sent = [base64.b64decode(part["image_url"]["url"].partition(",")[2]) for part in pictures]
    but_the_last_row = [
        {PIL.Image.open(file).tobytes()[:-1000] for file in each}
        for each in (map(io.BytesIO, sent), files)
    ]
    assert but_the_last_row[0] == but_the_last_row[1]


def test_prefixes_headers_and_body_fields_reach_the_server(tmp_path):
    with gateway(prefix=b"/team/a") as (port, seen):
        result = run(
            f"loadtest run chat --host http://127.0.0.1:{port}/team/a/v1/?api-version=2 {SHORT} "
            "--concurrency 2 --endpoint completions --header 'X-Team: ${TEAM}' --header 'X-B: 2' "
            """--extra-body '{"temperature": 0, "ignore_eos": null}'""",
            tmp_path,
            env={
                "TEAM": "blue",
                "OPENAI_API_KEY": "the-key",
                "OPENAI_BASE_URL": f"http://127.0.0.1:{port}/v1",
            },
        )
    head, body, _ = seen[-1]
    assert result.stage["requests"]["ok"] >= 4
    assert head.startswith("POST /team/a/v1/completions?api-version=2 ")
    assert {"x-team: blue", "x-b: 2", "authorization: Bearer the-key"} <= set(head.split("\r\n"))
    assert body["temperature"] == 0 and "ignore_eos" not in body and "prompt" in body
    assert len({id(connection) for _, _, connection in seen}) <= 5  # kept alive


def test_no_two_prompts_start_alike_across_stages_workers_or_runs(tmp_path):
    with gateway() as (port, seen):
        command = f"loadtest run chat --host 127.0.0.1:{port} --stage-time 1s --warmup-time 0"
        run(f"{command} --concurrency 8,8 --processes 2", tmp_path, out="a")
        run(f"{command} --concurrency 8", tmp_path, out="b")
    starts = [body["messages"][0]["content"][:20] for _, body, _ in seen]
    assert len(set(starts)) == len(starts) > 60


@pytest.mark.parametrize("how", [{"idle_s": 0.3}, {"close_after_reply": True}])
def test_a_server_that_closes_idle_connections_fails_no_request(how, tmp_path):
    with gateway(**how) as (port, _):
        load = "--rate 1.25 --arrivals constant" if "idle_s" in how else "--concurrency 2"
        result = run(
            f"loadtest run chat --host 127.0.0.1:{port} {load} --stage-time 3s --warmup-time 0",
            tmp_path,
        )
    assert result.stage["requests"]["ok"] >= 4 and not result.stage["errors"]


def test_a_connection_that_closes_after_a_500_fails_no_other_request(tmp_path):
    with gateway(replace(CASES["plain"], status=500)) as (port, _):
        result = run(
            f"loadtest run chat --host 127.0.0.1:{port} --rate 200 {SHORT} --down-time 2s", tmp_path
        )
    assert list(result.stage["errors"]) == ["http_500"]


def test_ipv6(simulator, tmp_path):
    try:
        socket.create_server(("::1", 0), family=socket.AF_INET6).close()
    except OSError:
        need(False, "this machine has no IPv6 loopback")
    url = simulator(host="::1").url
    result = run(f"loadtest run chat --host {url} -u 2 --output-tokens 20 {SHORT}", tmp_path)
    assert result.stage["requests"]["ok"] > 2
    assert result.stage["memory"]["peak_kv_cache_fraction"] > 0


def test_a_buffering_proxy_is_noticed(tmp_path):
    lump = Case("", [(380, b"".join(data for _, data in quirks.PLAIN))])
    with gateway(lump) as (port, _):
        result = run(f"loadtest run chat --host 127.0.0.1:{port} -u 2 {SHORT}", tmp_path)
    assert "a proxy seems to buffer" in str(result.stage["warnings"])


def test_a_slow_uplink_lengthens_each_request_by_its_size(tmp_path):
    with gateway() as (port, seen):
        result = run(
            f"loadtest run chat --host 127.0.0.1:{port} -u 2 {SHORT} --uplink 40kbit/s", tmp_path
        )
    head, body, _ = seen[-1]
    upload_ms = (len(head) + len(json.dumps(body, separators=(",", ":")))) * 8 / 40
    assert result.stage["ttft_ms"]["p50"] == pytest.approx(200 + upload_ms, rel=0.05)


@pytest.mark.parametrize(
    ("script", "kind"),
    [
        ([(i * 50, b": ping\n\n") for i in range(600)], "idle_timeout"),
        ([*quirks.tokens(3), (30_000, quirks.DONE)], "idle_timeout"),
        (quirks.tokens(600, gap=50), "total_timeout"),
        ([(0, b"data: ")] + [(0, b"x" * 2**20)] * 64, "oversized"),
    ],
    ids=["endless keep-alives", "a stall", "endless tokens", "an endless event"],
)
def test_a_stream_that_never_ends_is_cut_off_and_never_passes(script, kind, tmp_path):
    with gateway(Case("", script)) as (port, _):
        result = run(
            f"loadtest run chat --host 127.0.0.1:{port} -u 1 {SHORT} --slo 'e2e_p50<9s' "
            "--idle-timeout 1s --request-timeout 1.5s --down-time 2s",
            tmp_path,
        )
    assert kind in {record.get("error") for record in result.requests()}
    assert result.code == 4 and result.summary["complete"] is False
    assert result.summary["verdict"]["result"] == "inconclusive"
