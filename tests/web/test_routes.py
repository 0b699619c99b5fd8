"""The page's routes, its guards and how Locust exits, without a browser."""

import json
import signal
import socket
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest

MARKUP = "<img src=x onerror=alert(1)>"
LOGIN = """
from flask_login import UserMixin
from locust import events

from loadtest.swarm import LlmUser


class Chat(LlmUser):
    def visit(self):
        self.chat(self.prompt())


class Member(UserMixin):
    id = "member"


@events.init_command_line_parser.add_listener
def add_flag(parser):
    parser.add_argument("--team-name", default="blue")


@events.init.add_listener
def add_login(web_ui, **_):
    web_ui.app.secret_key = "for the test"
    web_ui.login_manager.request_loader(lambda r: Member() if "X-Member" in r.headers else None)
"""


def rows(statistics):
    return {row["method"] or "total": row["num_requests"] for row in statistics["stats"]}


def recorded(folder):
    requests = map(json.loads, (folder / "requests.jsonl").read_text().splitlines())
    return sum(request["stage"] >= 0 and request["outcome"] == "ok" for request in requests)


@pytest.mark.slow
def test_with_processes_totals_are_whole_and_a_stopped_run_can_be_followed_by_another(locust):
    web = locust("--processes", "2", "-u", "3", "-t", "300s")
    web.until(lambda: web.json("worker-count")["worker_count"] == 2)
    web.json("swarm", {})
    web.until(lambda: web.json("stats/requests")["user_count"] == 3)
    web.json("stop", {})
    assert web.json("swarm", {"concurrency": "2", "stage_time": "1s"})["success"]
    web.until_shown("Finished.")
    final = web.until(lambda: (s := web.json("stats/requests"))["state"] == "stopped" and s)
    assert set(rows(final).values()) == {recorded(web.folder / "run-2")}
    assert not web.summary()["complete"]
    stage = web.summary("run-2")["stages"][-1]
    assert web.end(signal.SIGTERM) == (0 if stage["valid"] else 4)


def test_ctrl_c_completes_the_folder_stops_the_server_and_does_not_wait_for_autoquit(locust):
    web = locust("--autostart", "--autoquit", "600", "--stage-time", "5m")
    web.until_shown("running, ")
    assert web.end(signal.SIGINT) == 4
    assert web.summary()["problem"] == "It was interrupted."


def test_autoquit_exits_with_the_runs_code(locust):
    flags = "--concurrency", "4", "--stage-time", "0.5s", "--slo", "e2e_p50<1ms"
    web = locust("--autostart", "--autoquit", "0", *flags, wait=False)
    code = web.process.wait(60)
    assert code == {"fail": 3, "inconclusive": 4}[web.summary()["verdict"]["result"]]
    assert web.summary()["complete"]


@pytest.fixture
def refusing_server():
    """Echoes the key in a refusal, as some gateways do."""

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            server.keys.append(self.headers["authorization"])
            body = f"{MARKUP} {self.path} {self.headers['authorization']}".encode()
            self.send_response(401)
            self.send_header("Content-Length", str(len(body)))
            self.end_headers()
            self.wfile.write(body)

        do_POST = do_GET

        def log_message(self, *_):
            pass

    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        server.keys = []
        threading.Thread(target=server.serve_forever, args=(0.05,), daemon=True).start()
        yield server
        server.shutdown()


def test_keys_stay_off_the_page_and_other_sites_cannot_start_a_run(locust, refusing_server):
    address = f"127.0.0.1:{refusing_server.server_port}"
    web = locust(
        *("--host", f"http://me:secret-password@{address}?api_key=secret-query"),
        *("--header", "X-Api-Key: secret-header", "--web-host-display-name", "https://lt.example"),
        environment={"OPENAI_API_KEY": "secret-variable", "OPENAI_BASE_URL": address},
    )
    form = {"host": f"http://{address}"}
    for foreign in (
        {"Origin": "https://other.example"},
        {"Origin": "null"},
        {"Origin": f"http://{address}"},
        {"Sec-Fetch-Site": "cross-site"},
        {"Host": f"other.example:{web.port}", "Origin": f"http://other.example:{web.port}"},
    ):
        assert web.ask("swarm", form, foreign)[0] == 403
        assert web.ask("logs", None, foreign)[0] == 403
    assert web.json("loadtest/live")["runs"] == 0
    assert refusing_server.keys == []
    assert web.ask("", None, {"Host": "lt.example", "Origin": "https://lt.example"})[0] == 200
    assert "Access-Control-Allow-Origin" not in web.ask("")[2]

    seen = []
    for host in (form["host"], f"http://{address}?key=secret-typed"):
        seen.append(web.ask("swarm", {"host": host}, {"Origin": web.url.rstrip("/")})[1])
        web.until_shown("did not start")
        seen += [web.ask(path)[1] for path in ("", "loadtest/live", "logs", "stats/report")]
    assert refusing_server.keys[0].startswith("Basic ")
    assert refusing_server.keys[-1] == "Bearer secret-variable"
    assert not [text for text in [*seen, web.log.read_text()] if "secret-" in text]
    assert not [text for text in seen if MARKUP in text]

    private = {"launch": "vllm", "server_python": "/no/python", "headless": "true"}
    web.json("swarm", {"host": "", "concurrency": "1", **private})
    web.until_shown("simulated")
    assert web.end(signal.SIGTERM) == 4
    assert web.summary()["problem"] == "It was interrupted."
    assert not web.summary()["flags"].keys() & {"launch", "server-python", "host"}


def test_another_host_in_the_form_gets_none_of_the_command_lines_keys(
    locust, refusing_server, scripted
):
    other = scripted()
    web = locust(
        *("--host", f"http://127.0.0.1:{refusing_server.server_port}", "--api-key-env", "KEY"),
        *("--header", "X-Team: secret-header", "--extra-body", '{"licence": "secret-body"}'),
        environment={"KEY": "secret-variable"},
    )
    form = {"concurrency": "1", "stage_time": "1s", "warmup_time": "0s", "output_tokens": "2"}
    web.json("swarm", {"host": other.url, **form})
    web.until_shown("Finished.")
    assert other.seen and "secret-" not in repr(other.seen)


def test_the_report_is_behind_the_login_and_under_the_base_path(locust, tmp_path):
    (file := tmp_path / "members.py").write_text(LOGIN)
    flags = "--web-login", "--autostart", "--concurrency", "1", "--stage-time", "0.5s"
    web, member = locust(*flags, file=file, base="/team"), {"X-Member": "yes"}
    link = 'href="/team/loadtest/report/1"'
    web.until(lambda: link in web.json("loadtest/live", None, member)["html"])
    report = (tmp_path / "run" / "report.html").read_text()
    assert web.ask("loadtest/report/1", None, member)[1] == report
    assert web.ask("loadtest/report/2", None, member)[0] == 404
    for path in ("loadtest/report/1", "loadtest/live"):
        assert web.ask(path)[1] == web.ask("login")[1]
    assert web.ask("swarm", {})[1] == web.ask("login")[1]
    assert "team_name" in web.ask("", None, member)[1]


def test_a_port_in_use_is_a_set_up_error(locust):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        web = locust("--web-port", str(taken.getsockname()[1]), "--processes", "1", wait=False)
        assert web.process.wait(60) == 2
    assert "Choose another --web-port" in web.log.read_text()
