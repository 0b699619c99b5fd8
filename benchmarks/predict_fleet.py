"""Three simulators behind real nginx, beside what one run of one of them predicts.

    python benchmarks/predict_fleet.py FOLDER

The load is conversations, whose later turns cost less on a replica that has seen the earlier ones.
Runs already in FOLDER are used again.
"""

import contextlib
import sys
import tempfile
from pathlib import Path

from predict_rig import FITTED, compare, figures, loadtest, serving, simulator
from rig import MISSED, free_port, target

COSTS = "--step-ms 12 --prefill-ms-per-token 0.06 --decode-ms-per-sequence 0.5 --overhead-ms 5"
RULES = {"round-robin": "", "least-requests": "least_conn;"}
LOAD = (
    "--rate 6 --turns 4 --think-time 500ms --input-tokens 200-600 --output-tokens 16-48 "
    "--tested-replicas 3 --warmup-time 7s --stage-time 150s"
)
NGINX = """
daemon off; pid nginx.pid; error_log stderr; events {{}}
http {{
  access_log off; client_body_buffer_size 1m;
  client_body_temp_path .; proxy_temp_path .; fastcgi_temp_path .; uwsgi_temp_path .;
  scgi_temp_path .;
  upstream fleet {{ {rule} {servers} }}
  server {{
    listen 127.0.0.1:{port};
    location / {{ proxy_pass http://fleet; proxy_buffering off; proxy_http_version 1.1; }}
  }}
}}
"""


def measure(folder):
    with contextlib.ExitStack() as stack:
        logs = [folder / f"server-{number}.log" for number in range(3)]
        urls = [stack.enter_context(serving(simulator(COSTS), log)) for log in logs]
        loadtest(f"run chat --host {urls[0]} {FITTED}", folder / "fitted")
        servers = " ".join(f"server {url.removeprefix('http://')};" for url in urls)
        for seed, (name, rule) in enumerate(RULES.items()):
            port, config = free_port(), folder / "nginx.conf"
            config.write_text(NGINX.format(rule=rule, servers=servers, port=port))
            with serving(f"nginx -p {folder} -c {config}", folder / "nginx.log", port) as url:
                run = loadtest(f"run conversation --host {url} {LOAD} --seed {seed}", folder / name)
            yield name, seed, run["stages"][0]


def main(folder):
    folder = Path(folder).resolve()
    folder.mkdir(exist_ok=True)
    for name, seed, measured in list(measure(folder)):
        with tempfile.TemporaryDirectory() as scratch:
            asked = f"predict {folder / 'fitted'} {LOAD} --seed {seed} --balancer {name}"
            stages = loadtest(asked, Path(scratch))["stages"][0], measured
        errors = compare(name, *map(figures, stages))
        shares = [stage["cache_hit_rate"] for stage in stages]
        print("Cached: {:.1%} predicted, {:.1%} measured".format(*shares))
        target(f"{name}, largest error", 100 * max(errors), 10, "%")
    return bool(MISSED)


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
