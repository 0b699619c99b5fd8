"""An adapter written against the public contract alone. Its server is the simulator, renamed."""

from servers.adapter import Adapter, Command, Facts, Metric

MODEL = "acme-simulated"


def command(launch):
    module = [launch.python, "-P", "-m", "servers.simulator"]
    return Command([*module, "--port", str(launch.port), "--model", MODEL, *launch.args])


def recognise(get):
    return any(card["id"] == MODEL for card in (get("/v1/models") or {}).get("data", []))


ADAPTER = Adapter(
    name="acme",
    recognise=recognise,
    describe=lambda get, model: Facts(version="acme-1.0"),
    command=command,
    metrics_path="/metrics",
    metrics={"output_tokens": Metric(["vllm:generation_tokens_total"])},
    simulated=True,
)
FAULTY = Adapter(name="faulty", recognise=lambda get: 1 / 0)
