"""What is particular to SGLang. The contract suite has the rest."""

import json
import os
import subprocess
import sys
import time
import urllib.error
import urllib.request
import zipfile
from contextlib import closing
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import MagicMock, patch

import psutil
import pytest
import torch

from nemo_rl import RunError, UserError, train
from nemo_rl.config.generation import GenerationConfig
from nemo_rl.distributed.slot import Slot
from nemo_rl.models.generation.interface import EngineSpec, Sampling
from nemo_rl.models.generation.remote import sglang_tensors
from nemo_rl.models.generation.sglang import engine as engine_module
from nemo_rl.models.generation.sglang import environment, settings
from nemo_rl.models.generation.sglang.engine import SglangEngine
from nemo_rl.models.recipe import Recipe
from tests.support import sglang_settings
from tests.support.direct import finish, give
from tests.support.engines import CPU, GPU, PROMPTS, SAMPLING, assert_plain, engines, generate, publish
from tests.support.models import load_plain, plain_logprobs
from tests.support.runs import read_rows

sglang, slow = pytest.mark.sglang, pytest.mark.slow


def spec_of(folder, precision="fp32", **options):
    return EngineSpec("sglang", Recipe(folder), precision, 128, GenerationConfig(backend="sglang", sglang_cfg=options))


def on_cpu(folder, **arguments):
    options = sglang_settings.OPTIONS | {"python": sglang_settings.sglang_python()}
    return spec_of(folder, **options | {"engine_kwargs": options["engine_kwargs"] | arguments})


@pytest.mark.parametrize(
    ("device", "options", "message"),
    [
        (CPU, {}, "generation.backend: the published SGLang needs a GPU"),
        (GPU, {"python": "/no/python"}, "sglang_cfg.python: there is no program"),
        (GPU, {"engine_kwargs": {"tp_size": 2}}, "engine_kwargs.tp_size: set .*tensor_parallel_size instead"),
        (GPU, {"engine_kwargs": {"host": "0.0.0.0"}}, "engine_kwargs.host: the library sets this"),
        (GPU, {"engine_kwargs": {"device": "cpu"}}, "engine_kwargs.device: the library sets this"),
        (GPU, {"enable_chunked_prefill": False, "max_num_batched_tokens": 64}, "max_num_batched_tokens: without"),
    ],
)
def test_what_cannot_work_is_refused_by_its_key(tiny_model, device, options, message):
    with pytest.raises(UserError, match=message):
        settings.check(spec_of(tiny_model(), **options), device)


@pytest.fixture
def index(tmp_path, monkeypatch):
    """A folder with one wheel in place of an index, and an empty cache."""
    with zipfile.ZipFile(tmp_path / "engine-1-py3-none-any.whl", "w") as wheel:
        wheel.writestr("engine.py", "")
        wheel.writestr("engine-1.dist-info/METADATA", "Metadata-Version: 2.1\nName: engine\nVersion: 1\n")
        wheel.writestr("engine-1.dist-info/WHEEL", "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n")
        wheel.writestr("engine-1.dist-info/RECORD", "")
    (tmp_path / "uv.toml").write_text(f"no-index = true\noffline = true\nfind-links = [{str(tmp_path)!r}]\n")
    monkeypatch.setenv("UV_CONFIG_FILE", str(tmp_path / "uv.toml"))
    monkeypatch.setenv("HF_ASSETS_CACHE", str(tmp_path / "cache"))
    monkeypatch.delenv("NRL_FORCE_REBUILD_VENVS", raising=False)
    return tmp_path


def worker(before="", **variables):
    """A process that prints the environment's Python, and uses it until its input ends."""
    script = (
        f"import {environment.__name__} as e; {before}\nprint(e.find_python('engine==1'), flush=True); open(0).read()"
    )
    pipes = dict(stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)
    return subprocess.Popen([sys.executable, "-c", script], env=os.environ | variables, **pipes)


def run_of(count, **variables):
    """The one Python that the workers of a run get."""
    workers = [worker("import time; time.sleep(0.5)", **variables) for _ in range(count)]
    (python,) = {each.communicate()[0].strip() for each in workers}
    subprocess.run([python, "-c", "import engine"], check=True)
    return Path(python)


@sglang
def test_the_environment_is_built_once_and_rebuilt_once_on_request(index):
    first = run_of(3)
    assert run_of(1, NRL_FORCE_REBUILD_VENVS="false") == first
    with worker() as other_run:
        other_run.stdout.readline()
        second = run_of(3, NRL_FORCE_REBUILD_VENVS="true")
        assert second != first and first.exists()
    assert run_of(1) == second and not first.exists()


@sglang
def test_a_build_that_was_cut_short_is_not_used(index):
    die_before_installing = (
        "import subprocess as s; run = s.run; s.run = lambda *a, **k: (run(*a, **k), __import__('os')._exit(9))"
    )
    with worker(die_before_installing) as killed:
        assert killed.wait() == 9
    (half,) = index.glob("cache/**/build_*/bin/python")
    assert run_of(1) != half and not half.exists()


@sglang
def test_a_build_that_fails_says_why(index):
    with pytest.raises(UserError, match=r"(?s)uv could not install engine==2.*engine==2.*sglang_cfg\.python"):
        environment.find_python("engine==2")


def calls_on_a_gpu(folder):
    """The arguments and the calls of an engine that starts, takes weights and sleeps."""
    server = MagicMock(folder=Path(folder).parent)
    server.http.get.return_value = {"weight_version": "3"}
    with (
        patch.object(engine_module, "Server", return_value=server),
        patch.object(torch.cuda, "ipc_collect"),
        patch.object(torch.cuda, "empty_cache"),
    ):
        engine = SglangEngine(spec_of(folder, "bf16", python=sys.executable), Slot(0, 1, GPU))
        engine.begin_load()
        engine.load({"model.norm.weight": torch.ones(64)})
        engine.finish_load(3)
        engine.sleep()
    return server.start.call_args.args[1], [(*call.args, {})[:2] for call in server.http.command.call_args_list]


def handle_on_a_gpu():
    """Torch's own description of a tensor, with only the driver's part of it made up."""
    storage = MagicMock(**{"_share_cuda_.return_value": (0, b"memory", 24, 512, b"counter", 1, b"event", True)})
    tensor = MagicMock(layout=torch.strided, is_nested=False, requires_grad=False, dtype=torch.float32, is_cuda=True)
    storage._untyped_storage.device.type = "cuda"
    tensor._typed_storage.return_value, tensor.size.return_value = storage, (2, 3)
    tensor.stride.return_value, tensor.storage_offset.return_value = (3, 1), 0
    real = {id(tensor): torch.Tensor, id(storage): torch.storage.TypedStorage}
    reductions = torch.multiprocessing.reductions
    with (
        patch.multiple(reductions, StorageWeakRef=MagicMock(), shared_cache={}),
        patch.object(reductions, "type", lambda value: real[id(value)], create=True),
        patch.object(torch.utils.hooks, "warn_if_has_hooks"),
        patch.object(torch.cuda, "get_device_properties", return_value=SimpleNamespace(uuid="gpu-1")),
    ):
        return sglang_tensors.encode([("weight", tensor)])


@sglang
def test_sglang_understands_what_it_is_sent_on_a_gpu(tiny_model):
    arguments, calls = calls_on_a_gpu(tiny_model())
    given = {"arguments": arguments, "reserved": list(settings.RESERVED), "calls": calls, "piece": handle_on_a_gpu()}
    command = [sglang_settings.sglang_python(), sglang_settings.SHIM / "read_calls.py"]
    done = subprocess.run(
        command, input=json.dumps(given), env=sglang_settings.variables(), capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
    read = json.loads(done.stdout.splitlines()[-1])
    assert arguments["enable_memory_saver"] and arguments["enforce_disable_flashinfer_allreduce_fusion"]
    memory_at = dict(read["history"])
    assert memory_at["/release_memory_occupation"] == []
    assert memory_at["/update_weights_from_tensor"] == ["weights"]
    assert memory_at["/update_weight_version"] == "all"
    expected = {"storage_device": 1, "tensor_size": [2, 3], "storage_size_bytes": 24, "storage_offset_bytes": 512}
    assert expected.items() <= read["handle"].items()


@sglang
@slow
@pytest.mark.parametrize(
    ("family", "workers", "options"),
    [
        ("qwen2", 2, {"tensor_parallel_size": 2}),
        ("qwen3", 1, {"enable_prefix_caching": False, "enable_chunked_prefill": False}),
        ("gpt2", 1, {"max_num_batched_tokens": 16}),
        ("qwen3_moe", 1, {}),
        ("qwen3_moe", 2, {"tensor_parallel_size": 2, "expert_parallel_size": 2}),
    ],
    ids=str,
)
def test_other_families_and_layouts(tiny_model, family, workers, options):
    shape = {"head_dim": 16} if family == "qwen2" else {}  # on a CPU, SGLang's TP takes it from the hidden size
    with engines("sglang", tiny_model(family, **shape), workers, **options) as (generation, _):
        for seed in (1, 2):
            model = publish(generation, load_plain(tiny_model(family, seed=seed, distinct=True, **shape)), seed)
            assert_plain(model, PROMPTS, generate(generation, PROMPTS))


@sglang
@slow
def test_a_misspelt_argument_is_named(tiny_model):
    with pytest.raises(UserError, match=r"engine_kwargs\.page_sise: SGLang has no such .* Did you mean page_size"):
        SglangEngine(on_cpu(tiny_model(), page_sise=1), Slot(0, 1, CPU))


@sglang
@slow
def test_the_server_is_private_computes_a_prompt_once_and_says_why_it_ended(tiny_model):
    others = set(psutil.Process().children(recursive=True))
    with closing(SglangEngine(on_cpu(tiny_model()), Slot(0, 1, CPU))) as engine:
        give(engine, load_plain(tiny_model()))
        http, cached = engine._server.http, {}

        async def events(*arguments, real=http.events):
            async for event in real(*arguments):
                cached[event["meta_info"]["id"]] = event["meta_info"]["cached_tokens"]
                yield event

        with patch.object(http, "events", events):
            finish(engine, PROMPTS[:1] * 4, Sampling(3))
        assert sorted(cached.values()) == [0, *[len(PROMPTS[0]) - 1] * 3]

        processes = set(psutil.Process().children(recursive=True)) - others
        sockets = [each for process in processes for each in process.net_connections()]
        assert {end.ip for each in sockets for end in (each.laddr, each.raddr) if end} == {"127.0.0.1"}
        with pytest.raises(urllib.error.HTTPError, match="401"):
            urllib.request.build_opener(urllib.request.ProxyHandler({})).open(f"{http._url}/model_info")

        engine.begin_load()
        with pytest.raises(RunError, match=r"(?s)SGLang ended.*\[3\]"):
            engine.load({"model.norm.weight": torch.ones(3)})


@sglang
@slow
def test_the_server_ends_with_a_process_that_is_killed(tiny_model):
    script = (
        "from tests.functional.test_sglang import *;"
        f"engine = SglangEngine(on_cpu({tiny_model()!r}), Slot(0, 1, CPU)); print(engine._server.folder, flush=True);"
        "time.sleep(600)"
    )
    with subprocess.Popen([sys.executable, "-c", script], stdout=subprocess.PIPE, text=True) as owner:
        folder = Path(owner.stdout.readline().strip())
        processes = psutil.Process(owner.pid).children(recursive=True)
        shared = {m.path for process in processes for m in process.memory_maps() if m.path.startswith("/dev/shm/sgl")}
        owner.kill()
    assert len(processes) >= 2
    _, left = psutil.wait_procs(processes, timeout=10)
    assert all(process.status() == psutil.STATUS_ZOMBIE for process in left)
    assert shared and not any(Path(path).exists() for path in [folder, *shared])


@sglang
@slow
def test_grpo_trains_on_it(toy, tmp_path, monkeypatch):
    for name, value in sglang_settings.ENVIRONMENT.items():
        monkeypatch.setenv(name, value)
    options = [f"generation.sglang_cfg.{name}={json.dumps(value)}" for name, value in sglang_settings.OPTIONS.items()]
    train(toy("generation.backend=sglang", "grpo.learning_rate=1e-2", *options))
    errors = [row["train/logprob_error"] for row in read_rows(tmp_path / "run/metrics.jsonl") if row["step"]]
    assert len(errors) == 2 and max(errors) < 1e-4


@sglang
@pytest.mark.gpu
def test_sleep_hands_back_the_gpu_and_weights_arrive_by_ipc(tiny_model):
    def free_share():
        time.sleep(1)
        free, total = torch.cuda.mem_get_info()
        return free / total

    spec = spec_of(tiny_model(head_dim=64), "bf16", gpu_memory_utilization=0.5)
    with closing(SglangEngine(spec, Slot(0, 1, GPU))) as engine:
        for seed in (1, 2):
            asleep = free_share()
            model = give(engine, load_plain(tiny_model(head_dim=64, seed=seed)), seed, GPU)
            assert asleep - free_share() > 0.25
            for prompt, sample in zip(PROMPTS, finish(engine, PROMPTS, SAMPLING), strict=True):
                expected = plain_logprobs(model, prompt, sample.tokens, SAMPLING.temperature)
                torch.testing.assert_close(torch.tensor(sample.logprobs), expected, rtol=0, atol=0.05)  # in bf16
            engine.sleep()


@pytest.mark.megatron
def test_weights_name_only_torch_s_functions_though_megatron_is_imported():
    import base64
    import pickle

    import megatron.core  # noqa: F401

    from nemo_rl.models.generation.remote.sglang_tensors import encode

    sent = base64.b64decode(encode([("weight", torch.eye(2))]))
    assert b"megatron" not in sent
    assert torch.equal(pickle.loads(sent)[0][1], torch.eye(2))
