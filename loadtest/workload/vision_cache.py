"""Does a cache answer repeated images in the model's place?

A load sends the same images again and again, which real users do not. So images that the server
cannot have seen are each sent twice. The same bytes cost the model the same work, so second
answers that keep coming sooner than the quickest first one did not come from the model.
"""

import io
import os
import time
from collections.abc import Mapping

import PIL.Image

from loadtest.workload import vision
from loadtest.workload.images import Image
from loadtest.workload.oip_model import Http, call
from loadtest.workload.vision import Payload, VisionPlan

# Eight quick repeats in ten: noise alone does that less than once in 10,000 runs.
_PAIRS, _SLOW_REPEATS_ALLOWED = 10, 2
_QUICK = 0.8  # of the quickest first answer's time
_LEAST_SAVING_S = 0.001  # less is within the noise of a busy machine
_SIZE = (320, 240)
_HIT_HEADERS = ("x-cache", "x-cache-status", "x-proxy-cache", "cf-cache-status")


def answers_from_a_cache(http: Http, plan: VisionPlan) -> bool:
    quickest_s, repeats_s = float("inf"), []
    upcoming = _never_seen(plan)
    for _ in range(_PAIRS):
        payload = upcoming
        first_s, first_status, _ = _timed(http, payload)
        # Made here, so that the repeat is the one that finds the server's threads asleep.
        upcoming = _never_seen(plan)
        repeat_s, status, headers = _timed(http, payload)
        if (first_status, status) != (200, 200):
            return False
        if any(headers.get(name, "").lower().startswith("hit") for name in _HIT_HEADERS):
            return True
        quickest_s = min(quickest_s, first_s)
        repeats_s.append(repeat_s)
        slow_s = min(_QUICK * quickest_s, quickest_s - _LEAST_SAVING_S)
        if sum(took_s > slow_s for took_s in repeats_s) > _SLOW_REPEATS_ALLOWED:
            return False
    return True


def _timed(http: Http, payload: Payload) -> tuple[float, int, Mapping[str, str]]:
    began = time.perf_counter()
    status, headers, _ = call(http, "POST", payload.path, payload.headers, payload.body)
    return time.perf_counter() - began, status, headers


def _never_seen(plan: VisionPlan) -> Payload:
    """Unseeded on purpose: an earlier run's images may still be in the cache."""
    chosen = []
    for _ in range(plan.per_request):
        file = io.BytesIO()
        PIL.Image.frombytes("RGB", (8, 6), os.urandom(8 * 6 * 3)).resize(_SIZE).save(file, "JPEG")
        chosen.append(vision.prepare(plan, Image("a made-up image"), file.getvalue()))
    return vision.payload_of(plan, chosen)
