"""Runs `tensorcast serve` on a free port of the loopback address, as a user would."""

import contextlib
import json
import os
import subprocess
import sys
import tempfile
import time

import httpx
import openai
import psutil
from prometheus_client.parser import text_string_to_metric_families

from tests.helpers import ROOT

KEY = "a-key-for-tests"
TORCHRUN = "-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1", "--nproc-per-node=2"


def wait_until(condition, timeout_s=60):
    deadline = time.monotonic() + timeout_s
    while not condition():
        assert time.monotonic() < deadline, "it did not happen in time"
        time.sleep(0.02)


class Server:
    def __init__(self, process, log, model, url):
        self.process = process
        self.model = model
        self.url = url
        self.client = openai.OpenAI(base_url=f"{url}/v1", api_key=KEY, max_retries=0, timeout=300)
        self.http = httpx.Client(base_url=url, headers={"authorization": f"Bearer {KEY}"}, timeout=300, trust_env=False)
        self._log = log

    def log(self):
        return os.pread(self._log.fileno(), 2**24, 0).decode(errors="replace")

    def descendants(self):
        return psutil.Process(self.process.pid).children(recursive=True)

    def metrics(self):
        """Return each sample by its name without the prefix, and by its finish reason if it has one."""
        values = {}
        for family in text_string_to_metric_families(self.http.get("/metrics").text):
            for name, labels, value, *_ in family.samples:
                assert labels["model_name"] == self.model
                reason = f":{labels['finished_reason']}" if "finished_reason" in labels else ""
                values[name.removeprefix("tensorcast:") + reason] = value
        return values

    def wait_until_idle(self):
        gauges = "num_requests_running", "num_requests_waiting", "kv_cache_usage_perc"
        wait_until(lambda: not any(map(self.metrics().get, gauges)))


@contextlib.contextmanager
def serving(model, *flags, launcher=()):
    path = os.pathsep.join(filter(None, [str(ROOT), os.environ.get("PYTHONPATH")]))
    settings = {"PYTHONPATH": path, "CUDA_VISIBLE_DEVICES": "", "OMP_NUM_THREADS": "1", "TENSORCAST_API_KEY": KEY}
    command = [sys.executable, *launcher, "-m", "tensorcast", "serve", str(model), "--port", "0", "--json", *flags]
    with (
        tempfile.TemporaryFile() as log,
        subprocess.Popen(command, stdout=subprocess.PIPE, stderr=log, env=os.environ | settings, cwd=ROOT) as process,
    ):
        try:
            line = process.stdout.readline()
            assert line, os.pread(log.fileno(), 2**20, 0).decode()
            yield Server(process, log, **json.loads(line))
        finally:
            with contextlib.suppress(psutil.NoSuchProcess):
                for child in psutil.Process(process.pid).children(recursive=True) if process.poll() is None else ():
                    child.kill()
            process.kill()
