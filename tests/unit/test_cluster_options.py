"""What the `cluster` keys and a Slurm job's allocation make of a run, before Ray starts."""

import os
from pathlib import Path

import pytest
import torch
from huggingface_hub import constants

from nemo_rl import UserError, load_config, train
from nemo_rl.config.cluster import ClusterConfig, ResourcesConfig
from nemo_rl.distributed.allocation import usable_cores, usable_memory
from nemo_rl.distributed.slot import apply_resource_limits
from nemo_rl.distributed.slurm_job import Job, JobFolder
from nemo_rl.distributed.slurm_node import cluster_options
from nemo_rl.runtime.plan.notices import run_facts, warn_of_unused_options
from nemo_rl.runtime.plan.placement import place, policy_shape
from nemo_rl.runtime.plan.shared_paths import shared_paths

AT_THE_START = ["ray.object_store_memory=1", "ray.dashboard_port=8265", "network.port_range=[10000,20000]"]
ENGINES = "generation.cluster"


@pytest.fixture
def in_job(tmp_path, monkeypatch):
    """A function that leaves what the batch script's first node does before it runs the command."""

    def enter(nodes, gpus, *command):
        job = Job(address="127.0.0.1:1", num_nodes=nodes, cpus=2, gpus=gpus, options=cluster_options(command))
        JobFolder(tmp_path).write("job", job.model_dump_json())
        monkeypatch.setenv("NRL_JOB_DIR", str(tmp_path))
        monkeypatch.setenv("RAY_ADDRESS", job.address)

    return enter


def notices(config, caplog):
    caplog.clear()
    warn_of_unused_options(config, run_facts(config, place(config, policy_shape(config))))
    return [message for message in caplog.messages if message.startswith(("cluster", "This run uses"))]


@pytest.mark.parametrize(
    ("nodes", "gpus", "options", "expected"),
    [
        (4, 8, [], [(4, 8)]),
        (4, 8, ["cluster.num_nodes=2"], [(2, 8)]),
        (4, 8, ["cluster.workers_per_node=2"], [(4, 2)]),
        (4, 8, [f"{ENGINES}.gpus_per_node=8"], [(3, 8), (1, 8)]),
        (4, 8, [f"{ENGINES}.num_nodes=2"], [(2, 8), (2, 8)]),
        (4, 8, [f"{ENGINES}.gpus_per_node=4", "grpo.reference.cluster.gpus_per_node=4"], [(3, 8), (1, 4), (1, 4)]),
        (4, 8, [f"{ENGINES}.gpus_per_node=4", "cluster.gpus_per_node=4"], [(4, 4), (1, 4)]),
        (2, 8, [f"{ENGINES}.gpus_per_node=2", f"{ENGINES}.num_nodes=2"], [(2, 6), (2, 2)]),
        (1, 8, [f"{ENGINES}.gpus_per_node=2"], [(1, 6), (1, 2)]),
        (3, 0, [], [(3, 1)]),
        (3, 0, [f"{ENGINES}.workers_per_node=2"], [(2, 1), (1, 2)]),
        (3, 8, ["cluster.ray.address=elsewhere:6379", "cluster.gpus_per_node=2"], [(1, 2)]),
    ],
)
def test_the_policy_takes_what_other_roles_leave_of_a_job(toy, in_job, nodes, gpus, options, expected):
    in_job(nodes, gpus)
    config = toy("cluster.gpus_per_node=null", "grpo.kl_coeff=0.1", *options)
    shapes = place(config, policy_shape(config)).values()
    assert [(shape.num_nodes, shape.workers_per_node) for shape in shapes] == expected
    assert {shape.device.type for shape in shapes} == {"cuda" if gpus else "cpu"}


def test_keys_that_come_too_late_for_ray_and_unused_parts_of_a_job_get_a_notice(stage, in_job, caplog):
    keys = [f"cluster.{key}" for key in AT_THE_START]
    joining = notices(stage("sft", *keys, "cluster.ray.address=head:6379", "cluster.network.interface=ib0"), caplog)
    assert [notice.split()[0] for notice in joining] == [key.split("=")[0] for key in keys]
    assert all("started already" in notice for notice in joining)
    alone = notices(stage("sft", *keys, "cluster.resources.gpu_memory_fraction=0.5"), caplog)
    assert [notice.split()[0] for notice in alone] == [
        "cluster.ray",
        "cluster.network",
        "cluster.resources.gpu_memory_fraction",
    ]
    assert not notices(stage("sft", keys[0], keys[2], "cluster.workers_per_node=2"), caplog)

    in_job(2, 0, "nemo-rl", "sft", keys[2])
    (late,) = notices(stage("sft", keys[0], keys[2]), caplog)
    assert late.startswith("cluster.ray.object_store_memory has no effect: the job's Ray has started")
    assert notices(stage("sft", "cluster.num_nodes=1"), caplog) == ["This run uses 1 of the job's 2 nodes."]
    in_job(2, 8)
    assert notices(stage("sft", "cluster.gpus_per_node=4"), caplog) == ["This run uses 8 of the job's 16 GPUs."]


def test_a_jobs_ray_reads_its_keys_from_the_command(tmp_path):
    (tmp_path / "base.yaml").write_text("cluster: {ray: {object_store_memory: 3, dashboard_port: '${seed}'}}")
    (tmp_path / "run.yaml").write_text("defaults: base.yaml\ncluster: {network: {interface: eth0}}")
    command = ["env", "A=1", "nemo-rl", "grpo", f"--config={tmp_path}/run.yaml", "seed=2000"]
    options = cluster_options([*command, "cluster.network.interface=ib0"])
    assert (options.ray.object_store_memory, options.ray.dashboard_port, options.network.interface) == (3, 2000, "ib0")
    assert cluster_options(["python", "mine.py", "--config", "theirs.toml"]) == ClusterConfig()


@pytest.mark.parametrize(
    ("option", "message"),
    [
        ("network.port_range=[20000,10000]", "port_range must be"),
        ("network.port_range=[80,10000]", "cluster.network.port_range"),
        ("network.interfac=eth0", "did you mean cluster.network.interface"),
        ("resources.gpu_memory_fraction=90", "cluster.resources.gpu_memory_fraction"),
        ("resources.cpu_per_worker=5000", "cpu_per_worker: asked for 1 x 5000 cores"),
        ("resources.memory_per_worker=1000000", "memory_per_worker: asked for 1 x 1e.06 GiB"),
    ],
)
def test_what_cannot_be_had_is_refused_by_its_key(stage, option, message):
    with pytest.raises(UserError, match=message):
        train(stage("sft", f"cluster.{option}"))


def test_an_engine_cannot_reserve_more_of_a_gpu_than_its_worker_has(toy, in_job):
    in_job(1, 8)
    options = ["cluster.gpus_per_node=8", "generation.backend=sglang", "cluster.resources.gpu_memory_fraction=0.4"]
    config = toy(*options, "generation.sglang_cfg.gpu_memory_utilization=0.5")
    with pytest.raises(UserError, match=r"sglang_cfg.gpu_memory_utilization \(0.5\) cannot exceed .*fraction \(0.4\)"):
        place(config, policy_shape(config))


@pytest.mark.gpu
def test_a_worker_cannot_allocate_past_its_fraction_of_the_gpu():
    gpu = torch.device("cuda", 0)
    total = torch.cuda.mem_get_info(gpu)[1]
    torch.cuda.empty_cache()
    try:
        apply_resource_limits(ResourcesConfig(gpu_memory_fraction=0.1), gpu)
        torch.empty(total // 50, dtype=torch.uint8, device=gpu)
        with pytest.raises(torch.OutOfMemoryError):
            torch.empty(total // 5, dtype=torch.uint8, device=gpu)
    finally:
        apply_resource_limits(ResourcesConfig(gpu_memory_fraction=1), gpu)


@pytest.mark.parametrize(
    ("variables", "mib"),
    [({"MEM_PER_NODE": 300}, 300), ({"MEM_PER_CPU": 200}, 200), ({"MEM_PER_GPU": 200, "GPUS_ON_NODE": 2}, 400)],
)
def test_cores_and_memory_are_the_allocations(monkeypatch, variables, mib):
    for name, value in (variables | {"CPUS_ON_NODE": 1}).items():
        monkeypatch.setenv(f"SLURM_{name}", str(value))
    assert (usable_cores(), usable_memory()) == (1, mib * 2**20)


def test_the_paths_that_nodes_must_see(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name in ("model", "cache/models--some--judge"):
        Path(name).mkdir(parents=True)
    for name in ("a1.jsonl", "a2.jsonl", "reward.py", "plugin.py"):
        Path(name).touch()
    options = ["policy.model_name=model", "policy.chat_template=chatml", "plugins=[json,plugin.py]"]
    options += ["data.dataset_name=[a*.jsonl, some/rows, 's3://bucket/a.jsonl']", "checkpoint.save_dir=saved"]

    def found(*more):
        paths = shared_paths(load_config("grpo", None, [*options, *more]))
        return {key: os.path.relpath(path, tmp_path) for key, path in paths.items() if path.is_absolute()}

    common = {"policy.model_name": "model", "data.dataset_name[0]": "a2.jsonl", "plugins[1]": "plugin.py"}
    common["checkpoint.save_dir"] = "saved"
    assert found("grpo.env.reward=reward.py:score") == common | {"grpo.env.reward": "reward.py"}
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
    assert found("grpo.env.reward=model:some/judge") == common
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert found("grpo.env.reward=model:some/judge") == common | {"grpo.env.reward": "cache/models--some--judge"}
