"""On-policy distillation (Agarwal et al. 2024): the student samples, and a teacher scores each of its tokens."""

from dataclasses import replace

from nemo_rl.algorithms.losses.penalties import Exact
from nemo_rl.algorithms.rl.launch import launch
from nemo_rl.algorithms.rl.method import Method
from nemo_rl.algorithms.running.result import RunResult
from nemo_rl.config.run import RunConfig


def train(config: RunConfig) -> RunResult:
    method, teacher = Method.of(config), config.distill.teacher
    if teacher.estimator == "full":
        return launch(config, replace(method, loss=method.loss.plus(Exact(teacher.coeff, "teacher_kl"))))
    return launch(config, replace(method, loss=replace(method.loss, teacher_coeff=teacher.coeff)))
