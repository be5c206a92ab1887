"""Both sides of the GPU benchmark, on a tiny model, so that it is ready when a GPU is."""

from pathlib import Path

import pytest


@pytest.mark.parametrize("algorithm", ["sft", "grpo"])
def test_the_sides_count_the_same_work(tmp_path, monkeypatch, algorithm):
    monkeypatch.syspath_prepend(Path(__file__).parents[2] / "benchmarks")
    import gpu
    import gpu_side

    sizes = {"vocab_size": 256, "hidden_size": 24, "intermediate_size": 16, "num_hidden_layers": 1}
    monkeypatch.setattr(gpu, "SHAPE", gpu.SHAPE | sizes)
    monkeypatch.setitem(gpu_side.ROWS_PER_STEP, algorithm, 2)
    monkeypatch.setattr(gpu_side, "TRL_MICRO_BATCH", 2)
    monkeypatch.setattr(gpu_side, "NEW_TOKENS", 4)
    gpu.save_random_model(tmp_path)
    seconds, ours = gpu_side.ours(algorithm, 2, tmp_path, tmp_path)
    _, theirs = gpu_side.theirs(algorithm, 2, tmp_path, tmp_path / "trl", "bf16")
    assert len(seconds) == 2 and ours == pytest.approx(theirs, abs=0 if algorithm == "sft" else 8)

    results = {side: {"seconds": [own], "tokens": [50], "peak_bytes": 0} for side, own in [("trl", 6), ("ours", 2)]}
    *_, fast, failed = gpu.rows("grpo", results | {"trl-bf16": None}, peak_rate=1000)
    assert "| 10.0% | 0.0 | 3.00x |" in fast and "failed" in failed
