"""Pictures of a few coloured shapes, to be counted."""

import random
import re
from collections.abc import Iterator

from PIL import Image, ImageDraw

COLOURS = ["red", "green", "blue", "orange", "purple", "black"]
CELLS = [(x, y) for x in range(8, 248, 80) for y in range(8, 248, 80)]


def pictures(path: str) -> Iterator[dict[str, object]]:
    """`path` is `train` or `test`, and seeds the pictures."""
    rng = random.Random(path)
    for _ in range({"train": 256, "test": 64}[path]):
        picture, count = Image.new("RGB", (256, 256), "white"), rng.randint(1, 5)
        pen = ImageDraw.Draw(picture)
        for left, top in rng.sample(CELLS, count):
            x, y, size = left + rng.randint(0, 15), top + rng.randint(0, 15), rng.randint(40, 60)
            rng.choice([pen.ellipse, pen.rectangle])([x, y, x + size, y + size], fill=rng.choice(COLOURS))
        yield {"prompt": "<image>How many shapes are there? Answer with a number.", "image": picture, "answer": count}


def is_right(response: str, answer: str) -> float:
    """By the first number, so that the form of the answer earns nothing."""
    words = ["zero", "one", "two", "three", "four", "five", "six", "seven", "eight", "nine"]
    first = re.search("|".join([r"\d+", *words]), response.lower())
    return float(bool(first) and first[0] in (str(answer), words[int(answer)]))
