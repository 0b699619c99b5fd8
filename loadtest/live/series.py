"""The exporter's metrics: their names, which are public, and their help."""

from typing import NamedTuple

PREFIX = "loadtest_"


class Series(NamedTuple):
    """A name without the prefix, and any labels beyond run, scenario and model."""

    name: str
    labels: tuple[tuple[str, str], ...] = ()


def series(name: str, /, **labels: str) -> Series:
    return Series(name, tuple(labels.items()))


# fmt: off
HISTOGRAMS = {
    "ttft_seconds": "Time to the first token of successful requests.",
    "itl_seconds": "Gaps between the chunks of successful requests.",
    "tpot_seconds": "Time per output token, one value for each successful request.",
    "e2e_seconds": "Whole time of successful requests.",
    "task_e2e_seconds": "The whole time of each task's successful requests.",
    "host_e2e_seconds": "The whole time of each target's successful requests.",
    "measure_seconds": "Each latency of a plug-in's or the scenario's own.",
}

# By the reading's key in a `Sample`: its name here, and its help.
READINGS = {
    "rss_bytes": ("server_resident_memory_bytes", "Resident memory of the server's processes."),
    "kv_cache_fraction": ("server_kv_cache_ratio", "Share of the KV cache in use."),
    "running": ("server_running", "Requests or images that the server is working on."),
    "waiting": ("server_waiting", "Requests or images in the server's queue."),
    "prefix_hit_rate": ("server_prefix_hit_ratio", "Prefix cache hits, as the server averages."),
    "preemptions": ("server_preemptions_total", "Requests paused to free the KV cache."),
    "prefix_queries": ("server_prefix_queries_total", "Tokens looked up in the prefix cache."),
    "prefix_hits": ("server_prefix_hits_total", "Tokens found in the prefix cache."),
    "input_tokens": ("server_input_tokens_total", "Input tokens, by the server's count."),
    "output_tokens": ("server_output_tokens_total", "Output tokens, by the server's count."),
    "ttft_seconds": ("server_ttft_seconds_total", "Sum of TTFTs, by the server's clock."),
    "ttft_count": ("server_first_tokens_total", "Requests in that sum of TTFTs."),
    "requests": ("server_requests_total", "Requests finished, by the server's count."),
    "images": ("server_images_total", "Images, by the server's count."),
    "batches": ("server_batches_total", "Batches that the server ran."),
    "cpu_seconds": ("server_cpu_seconds_total", "CPU time of the server's processes."),
    "queue_seconds": ("server_queue_seconds_total", "Time that requests spent queued."),
    "decode_seconds": ("server_decode_seconds_total", "Time spent preparing inputs."),
    "inference_seconds": ("server_inference_seconds_total", "Time spent in the model."),
    "postprocess_seconds": ("server_postprocess_seconds_total", "Time spent making replies."),
    "gpu_memory_bytes": ("gpu_memory_used_bytes", "GPU memory in use, over all GPUs."),
    "gpu_memory_total_bytes": ("gpu_memory_size_bytes", "GPU memory installed, over all GPUs."),
    "gpu_utilisation": ("gpu_utilisation_ratio", "Share of time that the GPUs were busy."),
    "gpu_power_watts": ("gpu_power_watts", "Power drawn by all GPUs."),
    "gpu_energy_joules": ("gpu_energy_joules_total", "Energy used by all GPUs."),
}

# A name that ends in _total is a counter, and any other a gauge.
VALUES = {
    "run_info": "The kind of scenario and the server's adapter.",
    "simulated": "1 if the server is a simulator, so that no figure is a measurement.",
    "requests_total": "Requests that have ended, by outcome.",
    "task_requests_total": "Each task's requests that have ended.",
    "host_requests_total": "Each target's requests that have ended.",
    "measure_sum": "The sum of each measure of a plug-in's or the scenario's own, in its unit.",
    "measure_samples_total": "How many values are in that sum.",
    "requests_started_total": "Requests sent.",
    "input_tokens_total": "Input tokens of successful requests.",
    "output_tokens_total": "Output tokens of successful requests.",
    "reasoning_tokens_total": "The output tokens that were spent on reasoning.",
    "other_model_replies_total": "Replies from a model that was not asked for.",
    "checked_answers_total": "Answers to requests that asked for a schema or a tool.",
    "valid_answers_total": "Those answers that fitted it.",
    "images_total": "Images of successful requests.",
    "tokens_estimated": "1 once a token count is an estimate, as the server gave none.",
    "slo_limit_seconds": "The time that a latency limit allows.",
    "slo_objective_ratio": "Share of samples that must meet a limit.",
    "slo_samples_total": "Requests, or for ITL gaps, held against a limit.",
    "slo_misses_total": "Samples that were slow or failed.",
    "replica_cost_per_hour": "One replica's hourly price, converted and with tax.",
    "tested_replicas": "Replicas behind the tested address, whose work the counters add up.",
    "stage": "The number of the stage that is running, from 1.",
    "stage_info": "The running stage's load, role and phase.",
    "target_users": "Users that a closed-loop stage asks for.",
    "target_arrivals_per_second": "Arrivals that an open-loop stage asks for.",
    "users": "Users in flight or thinking.",
    "requests_in_flight": "Requests sent and not yet ended.",
    "generator_cpu_ratio": "Share of a core that the busiest worker used in the last 2 s.",
    "generator_lag_seconds": "The longest stall of a worker's event loop in the last 2 s.",
    "stage_valid": "0 if the generator, not the server, shaped a finished stage.",
    "stage_result": "A finished stage against the SLO: 1 pass, 0 inconclusive, -1 fail.",
    "stage_slo_attainment_ratio": "Share of a finished stage's samples that met a limit.",
    "stage_requests_per_second": "A finished stage's throughput.",
    "stage_p95_seconds": "A finished stage's 95th percentile, from raw samples.",
    "stage_measure": "A finished stage's figures for each measure that is not built in.",
    "stage_accuracy_ratio": "Share of a finished stage's graded answers that were right.",
    "stage_frames_dropped_ratio": "Share of a finished stage's camera frames that were dropped.",
    "stage_cost": "A finished stage's cost for one unit of work.",
    "search_bracket_arrivals_per_second": "A guess at where capacity lies, while a search runs.",
    "sweep_max_requests_per_second": "What a sweep found the server to deliver flat out.",
    "sweep_knee_requests_per_second": "The load beyond which a sweep's latency climbs.",
    "verdict": "The verdict so far: 1 pass, 0 inconclusive, -1 fail.",
    "capacity_requests_per_second": "The highest load shown so far to meet the SLO.",
    "capacity_visits_per_second": "The same in visits, where a visit is not one request.",
    "capacity_users": "The same in users or cameras at once, for a closed loop.",
    "capacity_cost": "Cost for one unit of work at capacity.",
    "fleet_replicas": "Replicas that the peak needs, or else those planned.",
    "host_replicas": "Each target's part of those.",
    "host_limiting": "1 for the target that gave way first.",
    "fleet_cost_per_month": "What those replicas cost in 730 hours, with tax.",
    **dict(READINGS.values()),
}
# fmt: on
