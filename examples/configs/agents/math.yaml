# Math with a calculator and Python. GSM8K, MATH and AIME work as they are.
# yaml-language-server: $schema=../../../nemo_rl/config/schema.json
defaults: base.yaml
name: math

data:
  dataset_name: generated:arithmetic

grpo:
  env:
    name: math
    tools: [calculator, python]
    max_turns: 4
