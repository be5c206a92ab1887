import asyncio
import contextlib
import os
import signal
import subprocess
import sys
import textwrap
import time
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest

from nemo_rl.config.environment import EnvConfig
from nemo_rl.data.task import Task
from nemo_rl.environments.interface import Score, as_reply
from nemo_rl.environments.reward_pool import RewardPool
from nemo_rl.errors import UserError

MESSAGES = [
    {"role": "user", "content": "Hello"},
    {"role": "assistant", "content": "Hi"},
    {"role": "user", "content": "6 * 7?"},
]
TASK = Task(MESSAGES, "42", {"level": 3, "response": "a reference"}, "sums", "sums.jsonl, line 1")
NO_ANSWER = Task(MESSAGES, None, {"level": 3, "result": "42"}, "sums", "sums.jsonl, line 2")
CLEAN = {"reward_timeouts": 0, "reward_retries": 0}
EVALUATE = "import os, sys, time\ndef reward(response):\n    return eval(response)"


@pytest.fixture
def make_pool(tmp_path):
    def make(code, **options):
        (tmp_path / "mine.py").write_text(textwrap.dedent(code))
        config = EnvConfig(**{"reward": f"{tmp_path}/mine.py:reward", "num_workers": 1} | options)
        return stack.enter_context(RewardPool(config))

    with contextlib.ExitStack() as stack:
        yield make


def score(pool, response, task=TASK):
    return asyncio.run(pool.score(task, as_reply(response)))


def wait_until(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.01)


def test_math_from_a_coroutine_a_thread_and_after_a_tower_of_powers():
    async def episode():
        return await pool.score(TASK, as_reply(r"\boxed{\frac{84}{2}}"))

    with RewardPool(EnvConfig(num_workers=1, reward_timeout=1)) as pool, ThreadPoolExecutor(1) as thread:
        pool.check([TASK])
        with pytest.raises(UserError, match=r"`answer`.*sums.jsonl, line 2.*level, result.*data.answer_key"):
            pool.check([TASK, NO_ANSWER])
        assert score(pool, r"\boxed{9^{9^{9^{9}}}}").value == 0
        assert thread.submit(score, pool, "#### 42").result() == Score(1, CLEAN)
        assert asyncio.run(episode()) == Score(1, CLEAN)


@pytest.mark.parametrize(
    "code",
    [
        "def reward(answer, prompt, response): return (answer, prompt, response) == ('42', '6 * 7?', 'mine')",
        "async def reward(messages, *, level, absent=1): return (len(messages), level, absent) == (3, 3, 1)",
        "def reward(**given): return {'prompt', 'messages', 'response', 'answer', 'level'} <= set(given)",
        """
        def reward(data_source, solution_str, ground_truth, extra_info=None):
            return (data_source, solution_str, ground_truth, extra_info) == ('sums', 'mine', '42', {})
        """,
        "import sys\ndef reward(): return 'torch' not in sys.modules",
    ],
)
def test_a_reward_is_given_what_it_asks_for(make_pool, code):
    assert score(make_pool(code), "mine") == Score(1, CLEAN)


def test_neighbours_kwargs_and_extra_numbers_with_no_answer(make_pool, tmp_path):
    (tmp_path / "beside.py").write_text("ONE = 1")
    code = """
        import beside
        def reward(scale):
            from .beside import ONE
            return {"score": scale * beside.ONE, "exact": ONE == 1, "text": "7", "undefined": float("nan")}
    """
    pool = make_pool(code, reward_kwargs={"scale": 0.5})
    pool.check([NO_ANSWER])
    assert score(pool, "", NO_ANSWER) == Score(0.5, CLEAN | {"reward/exact": 1})


@pytest.mark.parametrize(
    ("code", "options", "message"),
    [
        ("", {"reward": "maths"}, "`math` or PATH.py:NAME, or in a run model:NAME, not `maths`"),
        ("", {"reward": "absent.py:reward"}, "absent.py: No such file"),
        ("def rewards(): ...", {}, "`reward` in .*mine.py.*no such function or class. It has: rewards"),
        ("\nimport absent_module", {}, r"No module named 'absent_module' \(line 2\)"),
        ("def reward(:", {}, "SyntaxError.*line 1"),
        ("import os; os._exit(3)", {}, "failed to load.*status 3"),
        ("def reward(tests): ...", {}, "`tests`, which sums.jsonl, line 1 lacks.*level, response"),
        ("def reward(scale=1): ...", {"reward_kwargs": {"scal": 2}}, "reward_kwargs.scal, only: scale"),
        ("def reward(response): ...", {"reward_kwargs": {"response": ""}}, "would hide the response"),
        ("def reward(): ...", {}, "returned None"),
    ],
)
def test_check_names_the_cause(make_pool, code, options, message):
    with pytest.raises(UserError, match=message):
        make_pool(code, **options).check([TASK])


def test_a_result_that_is_no_finite_number_is_refused(make_pool):
    pool = make_pool(EVALUATE)
    for result in ["float('nan')", "-float('inf')", "None", "'1'", "{'acc': 1}", "{'score': float('nan')}"]:
        with pytest.raises(UserError, match=r"`reward` in .*mine.py returned .*not a finite number.*jsonl, line 1"):
            score(pool, result)


@pytest.mark.parametrize(
    ("failure", "message"), [("1 / 0", r"ZeroDivisionError: division by zero \(line 3\)"), ("os._exit(7)", "status 7")]
)
def test_a_failure_is_retried_and_a_lasting_one_stops_the_run(make_pool, tmp_path, failure, message):
    pool = make_pool(EVALUATE)
    flag = str(tmp_path / "failed")
    once = f"1 if os.path.exists({flag!r}) else (os.mkdir({flag!r}), {failure})"
    assert score(pool, once) == Score(1, CLEAN | {"reward_retries": 1})
    with pytest.raises(UserError, match=f"`reward` in .*mine.py failed 3 times on sums.jsonl, line 1: .*{message}"):
        score(pool, failure)


def test_more_hanging_calls_than_workers(make_pool):
    async def step():
        return await asyncio.gather(
            *(pool.score(TASK, as_reply(response)) for response in ["time.sleep(600)"] * 3 + ["1"])
        )

    pool = make_pool(EVALUATE, num_workers=2, reward_timeout=0.4)
    assert asyncio.run(step()) == [Score(0, CLEAN | {"reward_timeouts": 1})] * 3 + [Score(1, CLEAN)]


def test_neither_a_slow_import_nor_a_blocked_loop_is_a_timeout(make_pool):
    async def step():
        call = asyncio.create_task(pool.score(TASK, as_reply("1")))
        await asyncio.sleep(0)
        time.sleep(0.6)
        return await call

    pool = make_pool(EVALUATE + "\ntime.sleep(0.6)", reward_timeout=0.4)
    assert score(pool, "1") == asyncio.run(step()) == Score(1, CLEAN)


def test_a_trial_that_times_out_is_reported(make_pool, caplog):
    make_pool("import time\ndef reward(): time.sleep(600)", reward_timeout=0.05).check([TASK])
    assert "reward_timeout=0.05" in caplog.text


def test_cancelled_calls_leave_no_stale_results_and_closing_kills_a_running_one(make_pool, tmp_path, caplog):
    async def cancel(response, flag):
        calls = [
            asyncio.create_task(pool.score(TASK, as_reply(f"os.mkdir({str(flag)!r}) or {response}"))) for _ in range(3)
        ]
        await asyncio.to_thread(wait_until, flag.exists)
        for call in calls:
            call.cancel()

    before = set(psutil.Process().children())
    with make_pool(EVALUATE, reward_timeout=600) as pool:
        asyncio.run(cancel("time.sleep(0.3) or 5", tmp_path / "first"))
        assert score(pool, "1") == Score(1, CLEAN)
        asyncio.run(cancel("time.sleep(600)", tmp_path / "second"))
    assert set(psutil.Process().children()) <= before
    assert not caplog.text


def test_the_fingerprint_and_replaced_workers_follow_the_file_as_first_read(make_pool):
    first, same = make_pool(EVALUATE, reward_timeout=0.4), make_pool(EVALUATE)
    edited = make_pool("def reward(): return 2")
    assert first.fingerprint == same.fingerprint != edited.fingerprint
    assert [score(first, response).value for response in ("time.sleep(600)", "1")] == [0, 1]


@pytest.mark.parametrize("ending", [signal.SIGKILL, signal.SIGINT])
def test_an_unguarded_script_runs_once_and_its_stuck_workers_end_with_it(tmp_path, ending):
    (tmp_path / "mine.py").write_text("def reward():\n    print('stuck')\n    return 9**9**9**9")
    script = """
        import asyncio, contextlib
        from nemo_rl.config.environment import EnvConfig
        from nemo_rl.data.task import Task
        from nemo_rl.environments.interface import as_reply
        from nemo_rl.environments.reward_pool import RewardPool
        print("begun", flush=True)
        config = EnvConfig(reward="mine.py:reward", reward_timeout=60)
        with contextlib.suppress(KeyboardInterrupt), RewardPool(config) as pool:
            asyncio.run(pool.score(Task([]), as_reply("")))
    """
    # A shell starts background jobs with SIGINT ignored.
    preamble = "import signal; signal.signal(signal.SIGINT, signal.default_int_handler)"
    (tmp_path / "script.py").write_text(preamble + textwrap.dedent(script))
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    with subprocess.Popen([sys.executable, "script.py"], cwd=tmp_path, process_group=0, **pipes) as driver:
        assert driver.stderr.readline() == "stuck\n"
        os.killpg(driver.pid, ending)  # the whole group, as a terminal does
        # Workers inherit these pipes, which therefore end only when every one of them has.
        assert driver.communicate(timeout=60) == ("begun\n", "")
