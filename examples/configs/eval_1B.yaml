# Qwen2.5-1.5B-Instruct on MATH-500, with 16 responses to each problem, on one GPU. It needs the vllm extra:
#   uv run --extra vllm examples/run_eval.py --config examples/configs/eval_1B.yaml
# yaml-language-server: $schema=../../nemo_rl/config/schema.json
cluster:
  gpus_per_node: 1

policy:
  model_name: Qwen/Qwen2.5-1.5B-Instruct

data:
  system_prompt: Solve the problem step by step, and put the final answer in \boxed{}.

generation:
  backend: vllm
  max_new_tokens: 2048
  temperature: 0.7

eval:
  dataset_name: HuggingFaceH4/MATH-500
  dataset_key: test
  num_tests_per_prompt: 16
  env:
    num_workers: 8
