"""Workers that the user starts, when they are slow to start or differ from the master."""

from tests.running import SHORT, Started
from tests.support import free_port

SLOW_TO_START = """
import gevent
from locust import events
from locust.runners import WorkerRunner

@events.init.add_listener
def load_something(runner, **_):
    gevent.sleep(3 * isinstance(runner, WorkerRunner))

from loadtest.swarm import LlmUser

class Chat(LlmUser):
    def visit(self):
        self.chat(self.prompt())

class Other(LlmUser):
    def visit(self):
        self.chat("not chosen")
"""
PLAIN = """
import loadtest.swarm
from locust import User, task

class Plain(User):
    @task
    def nothing(self):
        pass
"""


def master_with_a_worker_on(source, server, folder):
    (folder / "master.py").write_text(SLOW_TO_START)
    (folder / "worker.py").write_text(source)
    port = free_port()
    master = Started(
        f"locust -f master.py Chat --headless --master --master-bind-host 127.0.0.1 "
        f"--master-bind-port {port} --host {server.url} --rate 5 --arrivals constant "
        f"--output-tokens 1 {SHORT}",
        folder,
    )
    worker = Started(f"locust -f worker.py --worker --master-port {port}", folder, out=None)
    try:
        return master.finish(timeout_s=60)
    finally:
        worker.process.kill()
        worker.process.wait()


def test_a_worker_keeps_an_early_order_and_runs_only_the_masters_classes(scripted, tmp_path):
    server = scripted()
    result = master_with_a_worker_on(SLOW_TO_START, server, tmp_path)
    assert result.summary["stages"][0]["requests"]["ok"] == 10
    assert not any("not chosen" in seen.prompt for seen in server.seen)


def test_a_worker_whose_locustfile_has_no_class_of_ours_is_named(scripted, tmp_path):
    result = master_with_a_worker_on(PLAIN, scripted(), tmp_path)
    assert result.code == 2 and "Give every worker the master's locustfile" in result.text
