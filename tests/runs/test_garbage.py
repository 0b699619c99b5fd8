"""A scenario's cycles are collected, though a stage turns Python's own collection off."""

from tests.runs.test_own_scenarios import run_own


def test_cycles_that_outlive_their_visit_do_not_pile_up(scripted, tmp_path):
    source = """
        import gc, sys

        class Wasteful(ServiceUser):
            def visit(self):
                cycle = [str(n) for n in range(60_000)]
                cycle.append(cycle)
                self.request("POST", "/a", json=[time.time()])
                time.sleep(0.15)
                self.measure(blocks=sys.getallocatedblocks(), collecting=gc.isenabled())
    """
    server = scripted(lambda reply, seen: reply.whole({"n": 1}))
    result = run_own(tmp_path, source, f"--host {server.url} -u 3 --stage-time 5s --warmup-time 0s")
    measures = result.stage["measures"]
    assert measures["collecting"]["max"] == 0
    assert measures["blocks"]["max"] < 0.8 * 60_000 * measures["blocks"]["count"]
