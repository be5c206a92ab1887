# A small vision-language model learns to count shapes, on a CPU.
# yaml-language-server: $schema=../../nemo_rl/config/schema.json
name: grpo-shapes

policy:
  model_name: HuggingFaceTB/SmolVLM-256M-Instruct
  freeze_vision_tower: true
  processor_kwargs:  # one tile of 256 pixels, which is 16 tokens
    do_image_splitting: false
    max_image_size: {longest_edge: 256}
    size: {longest_edge: 256}
    image_seq_len: 16

data:
  dataset_class: examples/vision/shapes.py:pictures
  dataset_name: train
  val_dataset_name: test

generation:
  backend: builtin
  max_new_tokens: 6

grpo:
  num_prompts_per_step: 8
  num_generations_per_prompt: 8
  max_num_steps: 16
  learning_rate: 1e-5
  env:
    reward: examples/vision/shapes.py:is_right
