# Another model scores the responses. Set JUDGE_URL to its server, such as http://127.0.0.1:8000/v1.
# yaml-language-server: $schema=../../../nemo_rl/config/schema.json
defaults: base.yaml
name: judge

data:
  dataset_name: generated:arithmetic

grpo:
  env:
    name: judge
    judge:
      url: ${oc.env:JUDGE_URL}
      model: Qwen/Qwen2.5-7B-Instruct
      api_key: ${oc.env:JUDGE_KEY,null}
      request: {temperature: 0}
