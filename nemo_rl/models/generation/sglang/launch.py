"""A script that runs SGLang's server until its parent process ends.

It runs under SGLang's Python, so it cannot import `nemo_rl`. Its settings come on standard input, where other users
cannot read the API key.
"""

import difflib
import json
import os
import shutil
import signal
import sys
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

import psutil

MISTAKE = 2  # the exit status for a user's mistake, whose message is the last line of output


def main() -> None:
    settings = json.load(sys.stdin)
    threading.Thread(target=_exit_with_parent, args=(settings["parent"], settings["folder"]), daemon=True).start()

    from sglang.srt.entrypoints.http_server import launch_server
    from sglang.srt.server_args import ServerArgs

    _check_names(settings["arguments"], ServerArgs.__struct_fields__)
    arguments = ServerArgs(**settings["arguments"])
    arguments.resolve_once()
    launch_server(arguments, run_scheduler_process_func=_run_scheduler)


def _run_scheduler(*args: Any, **kwargs: Any) -> None:
    """Run SGLang's scheduler process, with LoRA layers that round once: see `models/adapted_linear.py`."""
    from sglang.srt.lora.backend.base_backend import BaseLoRABackend
    from sglang.srt.managers.scheduler import run_scheduler_process

    BaseLoRABackend.forward_with_base = _forward_with_base
    run_scheduler_process(*args, **kwargs)


def _forward_with_base(backend: Any, layer: Any, x: Any, *_: Any, all_reduce: Callable[..., Any] | None = None) -> Any:
    base = layer.base_layer
    change = layer.apply_lora(x.new_zeros(len(x), len(base.weight)), x)
    output = change.addmm_(x, base.weight.T)
    if all_reduce:
        output = all_reduce(output)
    if base.bias is None or base.skip_bias_add:
        return output
    return output + base.bias


def _exit_with_parent(parent: int, folder: str) -> None:
    while os.getppid() == parent:
        time.sleep(0.25)
    end(os.getpid(), folder)


def end(server: int, folder: str) -> None:
    """Remove a server's files, and kill its process group, which holds all of SGLang's processes."""
    with suppress(psutil.Error):
        leader = psutil.Process(server)
        for process in [leader, *leader.children(recursive=True)]:
            for mapped in process.memory_maps():
                if mapped.path.startswith("/dev/shm/sgl"):  # SGLang leaves these files behind
                    Path(mapped.path).unlink(missing_ok=True)
    shutil.rmtree(folder, ignore_errors=True)
    with suppress(ProcessLookupError):
        os.killpg(server, signal.SIGKILL)


def _check_names(arguments: dict[str, Any], known: tuple[str, ...]) -> None:
    for name in arguments:
        if name not in known:
            advice = "".join(f". Did you mean {near}?" for near in difflib.get_close_matches(name, known, 1))
            print(f"generation.sglang_cfg.engine_kwargs.{name}: SGLang has no such argument{advice}", flush=True)
            os._exit(MISTAKE)


if __name__ == "__main__":
    main()
