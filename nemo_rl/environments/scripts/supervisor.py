"""A script that runs one program within its limits. It reads the job and writes the outcome, both as JSON.

In bubblewrap it is process 1, which no other there can signal, and whose end is the end of them all.
"""

import ctypes
import json
import os
import resource
import select
import signal
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path
from typing import Any

IS_SEALED = os.getpid() == 1
TICK = 0.01  # seconds between looks at the program
MOST_DELAY = 4  # times the limit, however busy the machine is
PR_SET_DUMPABLE = 4


def restrict(job: dict[str, Any]) -> None:
    limits = {resource.RLIMIT_DATA: job["memory"], resource.RLIMIT_FSIZE: job["memory"], resource.RLIMIT_CORE: 0}
    # Before Linux 5.14 this would count all of the user's processes. Root is exempt, so `excess` counts them too.
    if IS_SEALED and [int(part) for part in os.uname().release.split(".")[:2]] >= [5, 14]:
        limits[resource.RLIMIT_NPROC] = job["processes"] + 1
    for kind, limit in limits.items():
        with suppress(ValueError):  # it is lower already
            resource.setrlimit(kind, (limit, limit))


def figure(file: str, word: bytes) -> int:
    with suppress(OSError, IndexError):  # the process has ended
        return int(Path(file).read_bytes().partition(word)[2].split()[0])
    return 0


def excess(job: dict[str, Any]) -> str | None:
    others = [f"/proc/{name}" for name in os.listdir("/proc") if name.isdigit() and name != "1"]  # noqa: PTH208
    if len(others) > job["processes"] or sum(figure(f"{p}/status", b"\nThreads:") for p in others) > job["processes"]:
        return "processes"
    # What forks share counts once in the second figure, which is slower to read.
    for file, word in [("status", b"\nVmRSS:"), ("smaps_rollup", b"\nPss:")]:
        if 1024 * sum(figure(f"{process}/{file}", word) for process in others) <= job["memory"]:
            return None
    return "memory"


def seconds_waited_for_a_core(pid: int) -> float:
    return figure(f"/proc/{pid}/schedstat", b" ") / 1e9


def watch(child: "subprocess.Popen[bytes]", outputs: dict[Any, bytearray], job: dict[str, Any]) -> str:
    start, pipes = time.monotonic(), list(outputs)
    while True:
        has_ended = child.poll() is not None
        ready = select.select(pipes, [], [], 0 if has_ended else TICK if pipes else TICK / 10)[0]
        for pipe in ready:
            outputs[pipe] += (piece := os.read(pipe.fileno(), 1 << 16))
            if not piece:
                pipes.remove(pipe)
        if sum(map(len, outputs.values())) > job["output"]:
            return "output"
        if has_ended and not ready:
            return "error" if child.returncode else "ok"
        seconds = time.monotonic() - start
        if max(seconds - seconds_waited_for_a_core(child.pid), seconds / MOST_DELAY) > job["timeout"]:
            return "time"
        if IS_SEALED and (limit := excess(job)):
            return limit


def main() -> None:
    job = json.load(sys.stdin)
    if IS_SEALED:
        signal.signal(signal.SIGINT, signal.SIG_DFL)
        ctypes.CDLL(None).prctl(PR_SET_DUMPABLE, 0, 0, 0, 0)  # so that the program cannot reach this one's pipes
    for name, text in [("main.py", job["code"]), ("input.txt", job["stdin"])]:
        Path(name).write_bytes(text.encode(errors="replace"))
    with Path("input.txt").open("rb") as stdin:
        pipes: dict[str, Any] = {"stdin": stdin, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
        command = [job["python"], "-I", "-u", "-X", "utf8", "main.py"]
        child = subprocess.Popen(command, preexec_fn=lambda: restrict(job), start_new_session=True, **pipes)
    outputs = {child.stdout: bytearray(), child.stderr: bytearray()}
    signal.signal(signal.SIGTERM, signal.SIG_DFL if IS_SEALED else signal.default_int_handler)
    try:
        status = watch(child, outputs, job)
    finally:
        with suppress(OSError):
            os.kill(-1 if IS_SEALED else -child.pid, signal.SIGKILL)
    print(json.dumps([status, *(own[: job["output"]].decode(errors="replace") for own in outputs.values())]))


if __name__ == "__main__":
    main()
