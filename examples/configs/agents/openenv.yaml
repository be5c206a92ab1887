# A game on an OpenEnv server, which sets the tasks. Start the server first:
#   uv run --no-project --with openenv examples/agents/openenv_server.py
# yaml-language-server: $schema=../../../nemo_rl/config/schema.json
defaults: base.yaml
name: openenv

data:
  dataset_name: generated:environment

grpo:
  env:
    name: openenv
    max_turns: 3
    openenv:
      url: http://127.0.0.1:8000
