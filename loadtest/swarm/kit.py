"""What one process needs to send a job's requests, made ready before any load starts."""

import random

from loadtest.config.credentials import read_credentials
from loadtest.config.settings import parse_settings
from loadtest.swarm import calls
from loadtest.swarm.messages import Job
from loadtest.transport.client import Client
from loadtest.transport.clock import LoopClock
from loadtest.workload.prompts import Deck


class Kit:
    def __init__(self, job: Job) -> None:
        self.job = job
        self.settings = parse_settings(job.flags)
        self.credentials = read_credentials(self.settings)
        self.clock = LoopClock()
        self.client = Client(job.url, self.credentials.headers, self.settings, self.clock)
        self.client.keep_alive = job.keep_alive
        self.deck = Deck(job.rows, job.seed, job.worker, job.workers) if job.rows else None
        self.image_urls = calls.data_urls(job.images) if job.kind == "llm" else []
        self.vision_call = calls.vision_calls(self.client, job) if job.vision_plan else None

    def pick_images(self, rng: random.Random) -> list[str]:
        count = self.settings.images_per_request or 1
        if count <= len(self.image_urls):
            return rng.sample(self.image_urls, count)
        return rng.choices(self.image_urls, k=count) if self.image_urls else []
