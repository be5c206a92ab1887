"""Runs SGLang's server until the process that started it ends. A script for SGLang's Python, which lacks `nemo_rl`.

Its orders come on standard input, where other users cannot read the key.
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

MISTAKE = 2  # the exit status when the last line of the output is a message for the user


def main() -> None:
    orders = json.load(sys.stdin)
    threading.Thread(target=_end_with, args=(orders["parent"], orders["folder"]), daemon=True).start()

    from sglang.srt.entrypoints.http_server import launch_server
    from sglang.srt.server_args import ServerArgs

    _check_names(orders["arguments"], ServerArgs.__struct_fields__)
    arguments = ServerArgs(**orders["arguments"])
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


def _end_with(parent: int, folder: str) -> None:
    while os.getppid() == parent:
        time.sleep(0.25)
    end(os.getpid(), folder)


def end(server: int, folder: str) -> None:
    """Remove a server's files, and kill the process group that it leads, which has all of SGLang's."""
    with suppress(psutil.Error):
        for process in [leader := psutil.Process(server), *leader.children(recursive=True)]:
            for mapped in process.memory_maps():
                if mapped.path.startswith("/dev/shm/sgl"):  # which it leaves behind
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
