"""The forms in which rows, tools and requests give images and videos."""

import base64
import io
import threading
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer

import numpy as np
import pytest

from nemo_rl import UserError
from nemo_rl.config.data import DataConfig
from nemo_rl.data.loading import Loader
from nemo_rl.data.media import markers_in, payload, without_markers
from nemo_rl.data.parsing import RowParser
from tests.support.runs import write_rows
from tests.support.scripted import call, observations, theatre
from tests.support.vision import picture, template_of

pytestmark = pytest.mark.vision


def png(seed=0):
    picture(seed).save(file := io.BytesIO(), "PNG")
    return file.getvalue()


def media_in(text):
    return [payload(int(found[2])) for found in markers_in(text)]


@pytest.fixture
def read(tiny_vlm, tmp_path):
    """A function from a file, or one row, to what the user says in it."""
    (tmp_path / "a.png").write_bytes(png())

    def first(row, **options):
        path = write_rows(tmp_path / "rows.jsonl", [row]) if isinstance(row, dict) else row
        config = DataConfig(dataset_name=str(path), **options)
        return (
            Loader(config, 0, RowParser.task, template_of(tiny_vlm("qwen2_5_vl")))
            .load()[0]
            .table[0]
            .messages[-1]["content"]
        )

    return first


def assert_the_picture(text):
    (media,) = media_in(text)
    assert without_markers(text) == "<image>a?" and np.array_equal(media.pictures()[0], picture(0))


def parts(first):
    return {"messages": [{"role": "user", "content": [first, {"type": "text", "text": "a?"}]}]}


@pytest.mark.parametrize(
    "row",
    [
        {"prompt": "<image>a?", "images": ["a.png"]},
        {"prompt": "a?", "Image": "a.png", "source": {"type": "image", "url": "gone.png"}},
        {"prompt": "<image>a?", "images": '["a.png"]'},
        {"prompt": [{"role": "user", "content": "<image>a?"}], "images": [{"image": "file://a.png"}]},
        parts({"type": "image"}) | {"images": ["a.png"]},
        parts({"type": "image", "path": "a.png"}),
        parts({"type": "image_url", "image_url": {"url": "data:image/png;base64,DATA"}}),
    ],
    ids=range(7),
)
def test_each_form_of_a_row_gives_the_picture(read, row, tmp_path):
    text = write_rows(path := tmp_path / "own.jsonl", [row]).read_text()
    path.write_text(text.replace("DATA", base64.b64encode(png()).decode()))
    assert_the_picture(read(path))


def test_a_column_of_datasets_or_of_bytes(read, tmp_path):
    import datasets

    for name, column in [("own", picture(0)), ("bytes", png()), ("verl", [{"bytes": png(), "path": None}])]:
        datasets.Dataset.from_dict({"prompt": ["a?"], "scan": [column]}).to_parquet(
            path := tmp_path / f"{name}.parquet"
        )
        assert_the_picture(read(path, image_key="scan"))
    card = "---\nconfigs: [{config_name: default, data_files: own.parquet}]\n---\n"
    (tmp_path / "README.md").write_text(card)  # as on the Hub, where `datasets` decodes the column
    assert_the_picture(read(tmp_path, image_key="scan"))


def test_a_picture_alone_is_a_prompt(read):
    assert without_markers(read({"prompt": "", "image": "a.png"})) == "<image>"


def test_a_picture_is_read_as_a_viewer_shows_it(read, tmp_path):
    from PIL import Image

    clear, deep = np.array([[[0, 0, 0, 0], [0, 0, 0, 255]]], np.uint8), np.array([[65535, 255]], np.uint16)
    for values in (clear, deep):
        Image.fromarray(values).save(tmp_path / "b.png")
        (media,) = media_in(read({"prompt": "a?", "image": "b.png"}))
        assert np.asarray(media.pictures()[0]).tolist() == [[[255] * 3, [0] * 3]]


def test_an_address_is_fetched_only_if_allowed(read, tmp_path, capsys):
    with ThreadingHTTPServer(("127.0.0.1", 0), partial(SimpleHTTPRequestHandler, directory=tmp_path)) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        row = {"prompt": "a?", "image": f"http://127.0.0.1:{server.server_port}/a.png?key=hunter2"}
        with pytest.raises(UserError, match=r"a\.png is an address, which only data\.media\.fetch_urls"):
            read(row)
        assert "a.png" not in capsys.readouterr().err  # where the server logs
        assert_the_picture(read(row, media={"fetch_urls": True}))
        server.shutdown()


@pytest.mark.parametrize(("options", "shades"), [({"video_fps": 1}, [0, 19]), ({"video_max_frames": 3}, [0, 10, 19])])
def test_a_video_s_file_is_sampled_evenly(read, tmp_path, options, shades):
    import av

    with av.open(tmp_path / "a.mp4", "w") as file:
        stream = file.add_stream("mpeg4", rate=10, width=32, height=16)
        for index in range(20):
            file.mux(stream.encode(av.VideoFrame.from_ndarray(np.full((16, 32, 3), 12 * index, np.uint8))))
        file.mux(stream.encode())
    (video,) = media_in(read({"prompt": "<video>a?", "clip": "a.mp4"}, video_key="clip", media=options))
    assert [round(np.mean(frame) / 12) for frame in video.pictures()] == shades and video.fps == len(shades) / 2


def test_a_phone_s_video_is_turned_upright(read, tmp_path):
    import av

    stored = np.zeros((16, 32, 3), np.uint8)
    stored[:, :16] = 255
    with av.open(tmp_path / "a.mp4", "w") as file:
        stream = file.add_stream("mpeg4", rate=2, width=32, height=16)
        stream.set_display_rotation(-90)  # clockwise, so the left half is shown on top
        for frame in [av.VideoFrame.from_ndarray(stored), av.VideoFrame.from_ndarray(stored), None]:
            file.mux(stream.encode(frame))
    (video,) = media_in(read({"prompt": "<video>a?", "clip": "a.mp4"}, video_key="clip"))
    shown = np.asarray(video.pictures()[0])
    assert shown.shape == (32, 16, 3) and shown[:16].min() > 200 and shown[16:].max() < 50


def test_a_tool_s_picture_outlasts_the_cut_of_its_text(tiny_vlm, tmp_path):
    code = "from tests.support.vision import picture\ndef look():\n    'Look.'\n    return [picture(0), 'x' * 99]"
    (tmp_path / "tool.py").write_text(code)
    template = template_of(tiny_vlm("qwen2_5_vl"))
    with theatre(template, tools=[f"{tmp_path}/tool.py:look"], max_observation_chars=20) as play:
        episode = play.play(call("look"), "done")
    ((media,),), (sample,) = map(media_in, observations(episode)), episode.samples(0)
    assert np.array_equal(media.pictures()[0], picture(0)) and "x" * 30 not in observations(episode)[0]
    patches = [is_trained for token, is_trained in zip(sample.tokens, sample.trained, strict=True) if token < 0]
    assert patches == [False] * 6  # 24 x 16 pixels, in patches of 8
