"""SGLang's and vLLM's own servers, started as a user would start them."""

import json
import os
import signal
import subprocess
import sys
import tempfile
import time
import urllib.request
from contextlib import contextmanager, suppress
from pathlib import Path

from nemo_rl.cpu_kernels import vllm_settings
from nemo_rl.models.generation.sglang.server import free_port
from tests.support import sglang_settings

KEYS = {"SGLANG_API_KEY": "user-s3cret", "SGLANG_ADMIN_API_KEY": "admin-s3cret", "VLLM_API_KEY": "vllm-s3cret"}
AS_DOCUMENTED = {
    "sglang": ["--enable-custom-logit-processor"],
    "vllm": ["--logprobs-mode", "processed_logprobs"],
}


def _sglang(model, scratch):
    command = [sglang_settings.sglang_python(), "-m", "sglang.launch_server", "--model-path", model]
    command += ["--api-key", KEYS["SGLANG_API_KEY"], "--admin-api-key", KEYS["SGLANG_ADMIN_API_KEY"]]
    command += ["--device", "cpu", "--attention-backend", "torch_native", "--max-total-tokens", "4096"]
    command += ["--context-length", "133", "--sleep-on-idle", "--skip-server-warmup"]
    variables = {
        "SGLANG_ALLOW_OVERWRITE_LONGER_CONTEXT_LEN": "1",
        "SGLANG_DISTRIBUTED_INIT_METHOD_OVERRIDE": f"file://{scratch}/rendezvous",
    }
    return command, sglang_settings.variables() | variables, "/ready"


def _vllm(model, scratch):
    command = [Path(sys.executable).with_name("vllm"), "serve", model, "--api-key", KEYS["VLLM_API_KEY"]]
    command += ["--enforce-eager", "--gpu-memory-utilization", "0.05"]
    for name, value in vllm_settings.OPTIONS["engine_kwargs"].items():
        command += [f"--{name.replace('_', '-')}", value if isinstance(value, str) else json.dumps(value)]
    variables = {"VLLM_SERVER_DEV_MODE": "1", "VLLM_NO_USAGE_STATS": "1", "VLLM_HOST_IP": "127.0.0.1"}
    return command, os.environ | vllm_settings.ENVIRONMENT | variables | {"OMP_NUM_THREADS": "1"}, "/health"


@contextmanager
def running(backend, model, flags=None, dtype="float32"):
    """The URL of a server with the `KEYS`."""
    port = free_port("127.0.0.1")
    with tempfile.TemporaryDirectory() as scratch, Path(scratch, "log").open("w") as log:
        command, variables, ready = {"sglang": _sglang, "vllm": _vllm}[backend](model, scratch)
        command += ["--dtype", dtype, "--host", "127.0.0.1", "--port", str(port)]
        command += AS_DOCUMENTED[backend] if flags is None else flags
        variables |= {"GLOO_SOCKET_IFNAME": "lo", "HF_HUB_OFFLINE": "1"}
        server = subprocess.Popen(command, env=variables, stdout=log, stderr=log, start_new_session=True)
        try:
            deadline = time.monotonic() + 600
            while not _answers(f"http://127.0.0.1:{port}{ready}"):
                assert server.poll() is None and time.monotonic() < deadline, Path(log.name).read_text()[-5000:]
                time.sleep(0.25)
            yield f"http://127.0.0.1:{port}"
        finally:
            with suppress(ProcessLookupError):
                os.killpg(server.pid, signal.SIGKILL)
            server.wait()


def _answers(url):
    try:
        with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(url, timeout=30):
            return True
    except OSError:
        return False
