"""What Prometheus is shown. No label holds anything that a client sent."""

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, ProcessCollector

from lmkiln.engine.scheduler import Scheduler


class Metrics:
    def __init__(self, scheduler: Scheduler | None) -> None:
        self.registry = registry = CollectorRegistry()
        ProcessCollector(registry=registry)
        self._responses = Counter("lmkiln_responses", "HTTP responses.", ["status"], registry=registry)
        self._prompt_tokens = Counter("lmkiln_prompt_tokens", "Tokens in prompts.", registry=registry)
        self._generated_tokens = Counter("lmkiln_generated_tokens", "Tokens written.", registry=registry)
        self._seconds = Histogram("lmkiln_reply_seconds", "Time to write a reply.", registry=registry)
        if scheduler is not None:
            running = Gauge("lmkiln_sequences_running", "Sequences in the batch.", registry=registry)
            running.set_function(lambda: len(scheduler.batch.running))
            waiting = Gauge("lmkiln_sequences_waiting", "Sequences waiting to join it.", registry=registry)
            waiting.set_function(lambda: scheduler.waiting)

    def answered(self, status: int) -> None:
        self._responses.labels(status).inc()

    def wrote(self, seconds: float, prompt_tokens: int, generated_tokens: int) -> None:
        self._seconds.observe(seconds)
        self._prompt_tokens.inc(prompt_tokens)
        self._generated_tokens.inc(generated_tokens)
