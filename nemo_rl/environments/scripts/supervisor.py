"""A script that runs one program within its limits. It reads the job and writes the outcome, both as JSON.

In bubblewrap it is process 1, so no other process there can signal it, and all of them end when it does.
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

IN_BUBBLEWRAP = os.getpid() == 1
TICK = 0.01  # seconds between looks at the program
MAX_SLOWDOWN = 4  # a program is stopped after this many times its limit, however busy the machine is
PR_SET_DUMPABLE = 4


def set_limits(job: dict[str, Any]) -> None:
    """Have the kernel limit this process. This runs in the child, before the program starts."""
    limits = {resource.RLIMIT_DATA: job["memory"], resource.RLIMIT_FSIZE: job["memory"], resource.RLIMIT_CORE: 0}
    # Before Linux 5.14 this would count all of the user's processes. Root is exempt, so `watch` counts them too.
    if IN_BUBBLEWRAP and [int(part) for part in os.uname().release.split(".")[:2]] >= [5, 14]:
        limits[resource.RLIMIT_NPROC] = job["processes"] + 1
    for kind, limit in limits.items():
        with suppress(ValueError):  # it is lower already
            resource.setrlimit(kind, (limit, limit))


def read_number(file: str, word: bytes) -> int:
    """Return the number that follows a word in a file under /proc."""
    with suppress(OSError, IndexError):  # the process has ended
        return int(Path(file).read_bytes().partition(word)[2].split()[0])
    return 0


def exceeded_limit(job: dict[str, Any]) -> str | None:
    """Return the limit that the program's processes exceed together, if there is one."""
    others = [f"/proc/{name}" for name in os.listdir("/proc") if name.isdigit() and name != "1"]  # noqa: PTH208
    if (
        len(others) > job["processes"]
        or sum(read_number(f"{p}/status", b"\nThreads:") for p in others) > job["processes"]
    ):
        return "processes"
    # VmRSS is quick to read, but counts memory that forks share once for each. Pss counts it once in all.
    for file, word in [("status", b"\nVmRSS:"), ("smaps_rollup", b"\nPss:")]:
        if 1024 * sum(read_number(f"{process}/{file}", word) for process in others) <= job["memory"]:
            return None
    return "memory"


def seconds_waited_for_a_core(pid: int) -> float:
    return read_number(f"/proc/{pid}/schedstat", b" ") / 1e9


def watch(child: "subprocess.Popen[bytes]", outputs: dict[Any, bytearray], job: dict[str, Any]) -> str:
    """Collect the program's output until it ends or hits a limit, and return its status."""
    start = time.monotonic()
    pipes = list(outputs)
    while True:
        has_ended = child.poll() is not None
        wait = TICK if pipes else TICK / 10  # a program that has closed its pipes is about to end
        ready, _, _ = select.select(pipes, [], [], 0 if has_ended else wait)
        for pipe in ready:
            piece = os.read(pipe.fileno(), 1 << 16)
            outputs[pipe] += piece
            if not piece:
                pipes.remove(pipe)
        if sum(map(len, outputs.values())) > job["output"]:
            return "output"
        if has_ended and not ready:
            return "error" if child.returncode else "ok"
        seconds = time.monotonic() - start
        if max(seconds - seconds_waited_for_a_core(child.pid), seconds / MAX_SLOWDOWN) > job["timeout"]:
            return "time"
        if IN_BUBBLEWRAP and (limit := exceeded_limit(job)):
            return limit


def main() -> None:
    job = json.load(sys.stdin)
    if IN_BUBBLEWRAP:
        signal.signal(signal.SIGINT, signal.SIG_DFL)
        ctypes.CDLL(None).prctl(PR_SET_DUMPABLE, 0, 0, 0, 0)  # so that the program cannot reach this one's pipes
    for name, text in [("main.py", job["code"]), ("input.txt", job["stdin"])]:
        Path(name).write_bytes(text.encode(errors="replace"))
    with Path("input.txt").open("rb") as stdin:
        pipes: dict[str, Any] = {"stdin": stdin, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
        command = [job["python"], "-I", "-u", "-X", "utf8", "main.py"]
        child = subprocess.Popen(command, preexec_fn=lambda: set_limits(job), start_new_session=True, **pipes)
    outputs = {child.stdout: bytearray(), child.stderr: bytearray()}
    signal.signal(signal.SIGTERM, signal.SIG_DFL if IN_BUBBLEWRAP else signal.default_int_handler)
    try:
        status = watch(child, outputs, job)
    finally:
        with suppress(OSError):
            os.kill(-1 if IN_BUBBLEWRAP else -child.pid, signal.SIGKILL)
    print(json.dumps([status, *(output[: job["output"]].decode(errors="replace") for output in outputs.values())]))


if __name__ == "__main__":
    main()
