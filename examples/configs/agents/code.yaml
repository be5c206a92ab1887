# Programs against unit tests, in the sandbox.
# yaml-language-server: $schema=../../../nemo_rl/config/schema.json
defaults: base.yaml
name: code

data:
  dataset_name: examples/agents/data/code.jsonl

grpo:
  env:
    name: code
    sandbox: {timeout: 5}
