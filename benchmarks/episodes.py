"""Many episodes at once, each of which calls a tool that sleeps. The policy's turns are scripted and take no time."""

import argparse
import sys
import tempfile
import time
from pathlib import Path

from measuring import cpu_name

sys.path.insert(0, str(Path(__file__).parents[1]))
from tests.support.scripted import call, observations, task, theatre

TOOLS = """
import asyncio, time
def blocking(seconds: float):
    time.sleep(seconds)
    return "awake"
async def awaiting(seconds: float):
    await asyncio.sleep(seconds)
    return "awake"
"""


def measure(file: Path, tool: str, episodes: int, seconds: float) -> float:
    with theatre(tools=[f"{file}:{tool}"]) as play:
        play.play(call(tool, seconds=0), "Done.")  # compiles the template
        start = time.perf_counter()
        played = play.play_all([task()] * episodes, [[call(tool, seconds=seconds), "Done."]] * episodes)
        elapsed = time.perf_counter() - start
    assert all(observations(episode) == ["awake"] for episode in played)
    return elapsed


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--episodes", type=int, default=512)
    episodes = parser.parse_args().episodes
    print("| Tool | Seconds with no sleep | With 1 s in each episode | The sum of the sleeps |\n|---|--:|--:|--:|")
    with tempfile.TemporaryDirectory() as folder:
        (file := Path(folder, "tools.py")).write_text(TOOLS)
        for tool in ("blocking", "awaiting"):
            bare, sleeping = (measure(file, tool, episodes, seconds) for seconds in (0, 1))
            print(f"| {tool} | {bare:.2f} | {sleeping:.2f} | {episodes} |")
    print(f"\n{cpu_name()}")


if __name__ == "__main__":
    main()
