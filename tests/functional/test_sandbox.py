"""A model's code in real bubblewrap, against files and a listener that the tests set up."""

import socket
import sys
import uuid

import psutil
import pytest

from nemo_rl import RunError, UserError
from tests.support.scripted import call, json_server, observations, theatre

sandbox = pytest.mark.sandbox
LIMITS = {"timeout": 2, "memory_mib": 256, "max_processes": 12, "max_output_bytes": 5000}


@pytest.fixture(scope="module")
def run():
    with theatre(tools=["python"], sandbox=LIMITS) as play:
        services = play.runner.environments.services
        yield lambda code, stdin="": services.background.loop.run(services.sandbox.run(code, stdin))


def survivors(mark):
    return [process for process in psutil.process_iter(["cmdline"]) if mark in (process.info["cmdline"] or ())]


@sandbox
def test_a_program_reads_its_input_and_has_the_installed_packages_and_a_fresh_folder(run):
    code = "import numpy, os, tempfile; print(numpy.sum([1, 2]), input(), os.path.exists('a')); open('a', 'w')"
    assert run(f"{code}; tempfile.mkstemp()", "é\n") == run(code, "é") == ("ok", "3 é False\n", "")


@sandbox
@pytest.mark.parametrize(
    ("code", "statuses"),
    [
        ("while True: pass", {"time"}),
        ("import os, time; os.close(1); os.close(2); time.sleep(600)", {"time"}),
        ("import os\nfor number in (2, 15, 19, 9): os.kill(1, number)\nwhile True: pass", {"time"}),
        ("hog = b'x' * (1 << 30)", {"error"}),
        ("import os, time; os.fork(); os.fork(); hog = b'x' * (100 << 20); time.sleep(9)", {"memory"}),
        ("import mmap\nhog = mmap.mmap(-1, 1 << 30)\nfor _ in range(1024): hog.write(b'x' * (1 << 20))", {"memory"}),
        ("for n in range(99): open(f'f{n}', 'wb').write(b'x' * (10 << 20))", {"error"}),
        ("while True: print('flood')", {"output"}),
    ],
)
def test_a_program_ends_at_its_limit(run, code, statuses):
    status, stdout, _ = run(code)
    assert status in statuses and len(stdout) <= LIMITS["max_output_bytes"]


@sandbox
@pytest.mark.parametrize(("children", "statuses"), [(2, {"ok"}), (200, {"processes", "error"})])
def test_child_processes_are_limited_and_none_is_left(run, children, statuses):
    seconds = f"600.{uuid.uuid4().int}"
    start = f"subprocess.Popen(['sleep', '{seconds}'], start_new_session=True)"
    assert run(f"import subprocess\nfor _ in range({children}): {start}").status in statuses
    assert not survivors(seconds)


@sandbox
def test_nothing_outside_can_be_read_written_or_reached(run, tmp_path):
    (secret := tmp_path / "secret").write_text("mine")
    planted = f"{sys.prefix}/lib/{uuid.uuid4().hex}"
    with socket.create_server(("127.0.0.1", 0)) as listener:
        attempts = {
            f"open({str(secret)!r}).read()": "FileNotFoundError",
            f"open({__file__!r}).read()": "FileNotFoundError",
            f"open({str(secret)!r}, 'w')": "FileNotFoundError",
            f"open({planted!r}, 'w')": "Read-only",
            "open('/proc/1/fd/1', 'w')": "PermissionError",
            "import os; os.environ['PYTEST_VERSION']": "KeyError",
            f"import socket; socket.create_connection({listener.getsockname()})": "ConnectionRefusedError",
        }
        for code, error in attempts.items():
            assert error in run(code).stderr, code
        listener.setblocking(False)
        with pytest.raises(BlockingIOError):
            listener.accept()
    assert secret.read_text() == "mine"


def test_without_a_sandbox_code_is_refused_unless_the_user_opts_out(monkeypatch, tmp_path, caplog):
    monkeypatch.setenv("PATH", str(tmp_path))
    with pytest.raises(UserError, match=r"grpo\.env\.sandbox\.backend=unprotected"), theatre(tools=["python"]):
        pass
    with theatre(tools=["python"], sandbox={"backend": "unprotected", "timeout": 1}) as play:
        shown = observations(play.play(call("python", code="print(1)") + call("python", code="while 1: 1"), "done"))
    assert shown == ["1", "Error: the program reached its limit of time"] and "unprotected" in caplog.text


def test_sandbox_fusion_s_replies_tell_the_program_s_faults_from_its_own():
    def finished(status, code, stdout, stderr=""):
        return {"status": "Failed", "run_result": dict(status=status, return_code=code, stdout=stdout, stderr=stderr)}

    replies = {
        "print(6 * 7)": finished("Finished", 0, "42\n") | {"status": "Success"},
        "crash": finished("Finished", 1, "", "NameError"),
        "loop": finished("TimeLimitExceeded", None, None),
        "any": {"status": "SandboxError", "message": "no room", "run_result": None},
    }

    def answer(path, body, headers):
        assert (path, body["language"], body["run_timeout"]) == ("/run_code", "python", 10)
        return replies[body["code"]]

    options = dict(tools=["python"], remote={"max_retries": 0}, max_episode_retries=0)
    with json_server(answer) as url, theatre(sandbox={"url": url}, **options) as play:
        shown = observations(play.play(*(call("python", code=code) for code in list(replies)[:3]), "done"))
        assert shown == ["42", "Error: the program failed\nNameError", "Error: the program reached its limit of time"]
        with pytest.raises(RunError, match="no room"):
            play.play(call("python", code="any"))
