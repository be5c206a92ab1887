# Accuracy, pass@k and the majority vote of a small model on held-out sums, in about a minute on a CPU.
# For a trained one: policy.model_name=results/sft-arithmetic
# yaml-language-server: $schema=../../nemo_rl/config/schema.json

policy:
  model_name: HuggingFaceTB/SmolLM2-135M-Instruct

generation:
  backend: builtin
  max_new_tokens: 20
  temperature: 0.7

eval:
  dataset_name: generated:arithmetic
  max_samples: 100
  num_tests_per_prompt: 4
