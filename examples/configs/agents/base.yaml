# What these examples share. They are sized to try out on a CPU: learning takes a larger model and more rows.
#   uv run nemo-rl grpo --config examples/configs/agents/sql.yaml
# yaml-language-server: $schema=../../../nemo_rl/config/schema.json
policy:
  model_name: HuggingFaceTB/SmolLM2-135M-Instruct

data:
  dataset_name: generated:arithmetic

generation:
  max_new_tokens: 64

grpo:
  num_prompts_per_step: 2
  num_generations_per_prompt: 4
  max_num_steps: 2
