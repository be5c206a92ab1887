# TRL's trainers, with the arguments of transformers' Trainer. ../table.py describes the form.
title: TRL 1.20
entry_points: ^trl\W|(^|[/.])(sft|dpo|kto|orpo|cpo|reward|grpo|rloo|distillation|gkd)(\.py)?$
packages: {trl: ""}

spellings:
  torch_dtype: dtype
  max_seq_length: max_length
  evaluation_strategy: eval_strategy
  use_liger: use_liger_kernel
  use_liger_loss: use_liger_kernel
  vllm_importance_sampling_cap: vllm_importance_sampling_clip_max
  vllm_max_model_len: vllm_max_model_length
  config_file: accelerate_config
  nnodes: num_machines
  model_init_kwargs.torch_dtype: dtype
  model_init_kwargs.revision: model_revision
  model_init_kwargs.(dtype|attn_implementation|trust_remote_code|use_cache): "*"

trainers:
  sft: {learning_rate: 2.0e-5, loss_type: nll, shuffle_dataset: false}
  dpo: {learning_rate: 1.0e-6, loss_type: [sigmoid], beta: 0.1, disable_dropout: true}
  kto: {learning_rate: 1.0e-6, loss_type: kto, beta: 0.1, disable_dropout: true, train_sampling_strategy: sequential}
  orpo: {learning_rate: 1.0e-6, beta: 0.1, disable_dropout: true}
  cpo: {learning_rate: 1.0e-6, loss_type: sigmoid, beta: 0.1, disable_dropout: true}
  reward: {learning_rate: 1.0e-4, disable_dropout: true}
  grpo: {learning_rate: 1.0e-6, loss_type: dapo, beta: 0.0, num_generations: 8, max_completion_length: 512, shuffle_dataset: true}
  rloo: {learning_rate: 1.0e-6, beta: 0.05, num_generations: 2, max_completion_length: 512, shuffle_dataset: true}
  distillation: {learning_rate: 1.0e-6, beta: 1.0, max_completion_length: 512, shuffle_dataset: true}
  gkd: {learning_rate: 2.0e-5, beta: 0.5, temperature: 0.9, disable_dropout: true}

releases:
  "0.15":
    defaults: {ref_model_mixup_alpha: 0.9, ref_model_sync_steps: 64}
    trainers: {grpo: {loss_type: grpo}}
    lacks: scale_rewards num_iterations
  "0.17": {trainers: {grpo: {temperature: 0.9, top_k: 50}}, last_with: vllm_device, lacks: vllm_mode steps_per_generation}
  "0.18":
    defaults: {bf16: false, packing_strategy: wrapped}
    trainers: {grpo: {beta: 0.04}}
    lacks: assistant_only_loss chat_template_path packing_strategy
  "0.19": {last_with: max_seq_length}
  "0.21": {trainers: {grpo: {loss_type: bnpo}}, lacks: dtype}
  "0.22": {defaults: {vllm_importance_sampling_correction: false}}
  "0.23": {trainers: {reward: {learning_rate: 5.0e-5}}}
  "0.25":
    defaults: {vllm_importance_sampling_mode: token_truncate, vllm_importance_sampling_clip_max: 2.0}
    trainers: {grpo: {max_prompt_length: 512}}
    lacks: vllm_importance_sampling_mode use_bias_correction_kl
  "0.26": {trainers: {kto: {max_prompt_length: 512}, rloo: {max_prompt_length: 512}}, last_with: torch_dtype}
  "0.27": {trainers: {orpo: {max_prompt_length: 512}, cpo: {max_prompt_length: 512}}}
  "0.28": {trainers: {dpo: {max_prompt_length: 512, truncation_mode: keep_end}}, last_with: max_prompt_length rpo_alpha}
  "1.9": {trainers: {grpo: {max_completion_length: 256}, rloo: {max_completion_length: 256}}}
  "1.10": {defaults: {use_bias_correction_kl: false}}

groups:
- translated:  # the launcher
    entry_point: {to: "", rule: entry_point, note: "the `trl` command, or the script behind it"}
    (num_processes|nproc_per_node|num_machines|accelerate_config): {part: cluster.gpus_per_node cluster.num_nodes}
    use_cpu: {to: cluster.gpus_per_node cluster.num_nodes, default: false, rule: devices}
    mixed_precision: {part: policy.precision}
    deepspeed: {to: "", rule: deepspeed, note: "weights are sharded with FSDP2, so the file may hold no optimizer or schedule"}
  without_effect:
    it tells the launcher's processes how to meet: >-
      machine_rank node_rank local_rank main_process_(ip|port) master_(addr|port) rdzv_* standalone same_network
      multi_gpu ddp_* ignore_bias_buffers
    weights are sharded with FSDP2, and the layout never changes the result: >-
      fsdp fsdp_* use_(fsdp|deepspeed) zero_stage zero3_* ds3_gather_for_generation
    set the variable in your shell: env.*
  unsupported:
    it decides the size of a batch, so set it in your shell or give num_processes: env.CUDA_VISIBLE_DEVICES
    set the sizes in policy.dtensor_cfg: parallelism_config*

- translated:  # the model
    model_name_or_path: {to: policy.model_name, rule: model}
    model_revision: {part: policy.model_name}
    trust_remote_code: policy.trust_remote_code
    bf16: {to: policy.precision, default: null, always: true, rule: compute_precision, note: null is true unless fp16 is}
    fp16: {part: policy.precision, default: false}
    dtype: {to: policy.precision, default: float32, rule: stored_precision}
    attn_implementation: {to: "", rule: attention}
    model_init_kwargs.*: {to: policy.hf_config_overrides.*, rule: model_option}
    (chat_template_path|chat_template): {to: policy.chat_template, rule: chat_template}
    eos_token: {to: "", rule: end_token}
    (gradient_checkpointing|activation_checkpointing): policy.gradient_checkpointing
    activation_offloading: {to: policy.offload.activations, values: {true: true, false: {}}}
    router_aux_loss_coef: {to: "", default: null, always: true, rule: router_loss, note: it must be 0 unless the model is known to get no such loss}
    use_peft: {part: policy.lora.rank, default: false}
  without_effect:
    it tunes kernels, memory or messages: >-
      (gradient|activation)_checkpointing_kwargs* torch_compile* use_liger_kernel liger_kernel_config* use_cache
      torch_empty_cache_steps tf32 full_determinism
    rows are packed, so there is no padding: pad_token pad_to_multiple_of padding_free padding_value label_pad_token_id
    validation computes as training does: (bf16|fp16)_full_eval
  unsupported:
    frozen weights are held in 16 or 4 bits: load_in_8bit
    no noise is added to the embeddings: neftune_noise_alpha
    only causal language models are trained: is_encoder_decoder

- when: use_peft
  translated:
    lora_r: {to: policy.lora.rank, default: 16}
    lora_alpha: {to: policy.lora.alpha, default: 32, rule: lora_alpha}
    use_rslora: {part: policy.lora.alpha, default: false, note: alpha is multiplied by the root of the rank}
    lora_dropout: {to: policy.lora.dropout, default: 0.05, rule: lora_dropout}
    lora_target_modules:
      to: policy.lora.target_modules
      default: null
      always: true
      rule: lora_layers
      note: "null is q_proj and v_proj, as PEFT chooses for Llama, Mistral, Gemma and Qwen"
    lora_modules_to_save: {to: "", rule: saved_layers, note: "only a reward model's head, which is always trained"}
  without_effect:
    the trainer decides it: lora_task_type
  unsupported:
    only plain LoRA is offered: use_dora
    name the experts in policy.lora.target_modules: lora_target_parameters
- translated:
    disable_dropout: {part: policy.lora.dropout, note: a model's own dropout is always off}
    load_in_4bit: {to: policy.lora.load_in_4bit, default: false}
- when: load_in_4bit
  without_effect:
    it sets how the codes are stored: bnb_4bit_quant_storage
  replaced:
    each block's scale is kept whole: use_bnb_nested_quant
  unsupported:
    weights are quantised to NF4: bnb_4bit_quant_type=nf4

- translated:  # the data
    dataset_name: {to: data.dataset_name, when: ["!datasets", "!dataset_mixture.datasets"]}
    dataset_config: {to: data.subset, when: ["!datasets", "!dataset_mixture.datasets"]}
    dataset_train_split: {to: data.dataset_key, default: train, when: ["!datasets", "!dataset_mixture.datasets"]}
    dataset_test_split: {part: data.val_dataset_key, default: test}
    (datasets|dataset_mixture.datasets): {to: data.dataset_name data.dataset_key data.dataset_weights, rule: mixture}
    (test_split_size|dataset_mixture.test_split_size): {to: data.val_fraction, rule: held_out}
    (data_seed|dataset_mixture.seed): data.dataset_cfg.seed
    dataset_prompt_column:
      to: data.prompt_key data.require_messages
      default: null
      always: true
      rule: prompt_column
      note: "of Open R1's scripts; without it, a prompt that is text stops the run, because TRL would give it no template"
    system_prompt: {to: data.system_prompt, when: {trainer: [grpo, rloo]}, note: "of Open R1's scripts, of which only GRPO's reads it"}
    dataloader_drop_last: data.drop_last
    train_sampling_strategy: {to: data.shuffle, default: random, rule: order}
    shuffle_dataset: {part: data.shuffle}
  without_effect:
    rows are read and tokenised before the first step: >-
      dataset_num_proc dataloader_* remove_unused_columns label_names length_column_name accelerator_config.non_blocking
  unsupported:
    "rows are read before the first step and shuffled as a whole, and data.read_limit bounds them": dataset_streaming streaming
    each batch is drawn in the same way: accelerator_config* group_by_length auto_find_batch_size
    a resumed run goes on where it stopped: ignore_data_skip

- translated:  # the updates
    seed: {to: seed, default: 42}
    per_device_train_batch_size:
      {to: ALGO.global_batch_size ALGO.micro_batch_size, default: 8, rule: batch, note: times the accumulation and the GPUs}
    gradient_accumulation_steps: {part: ALGO.global_batch_size ALGO.gradient_accumulation_steps, default: 1}
    max_steps: {to: ALGO.max_num_steps, default: -1, none: [-1, 0], rule: steps, note: "in RL, from updates to steps"}
    num_train_epochs: {to: ALGO.max_num_epochs, default: 3.0, rule: epochs, when: {max_steps: [null, -1, 0]}}
    learning_rate: ALGO.learning_rate
    lr_scheduler_type:
      to: ALGO.lr_schedule
      default: linear
      note: "in RL, the updates of one step share a rate"
      values: {linear: linear, cosine: cosine, cosine_with_min_lr: cosine, constant: constant, constant_with_warmup: constant}
    lr_scheduler_kwargs.min_lr_rate: {to: ALGO.min_lr_ratio, when: {lr_scheduler_type: [cosine_with_min_lr]}}
    lr_scheduler_kwargs.min_lr: {to: ALGO.min_lr_ratio, rule: share_of_the_rate, when: {lr_scheduler_type: [cosine_with_min_lr]}}
    lr_scheduler_kwargs.num_cycles: {to: ALGO.lr_cycles, when: {lr_scheduler_type: [cosine, cosine_with_min_lr]}}
    warmup_steps: {to: ALGO.warmup_steps ALGO.warmup_ratio, default: 0, rule: warmup}
    warmup_ratio: {part: ALGO.warmup_ratio}
    optim:
      to: ALGO.optimizer
      values:
        {adamw_torch: adamw, adamw_torch_fused: adamw, paged_adamw_32bit: adamw, adamw_8bit: adamw_8bit,
         adamw_bnb_8bit: adamw_8bit, adamw_torch_8bit: adamw_8bit, paged_adamw_8bit: adamw_8bit}
    weight_decay: {to: ALGO.weight_decay ALGO.decay_norms_and_biases, default: 0.0, rule: weight_decay}
    adam_beta1: {to: ALGO.adam_betas, default: 0.9, rule: betas}
    adam_beta2: {part: ALGO.adam_betas, default: 0.999}
    adam_epsilon: {to: ALGO.adam_eps, default: 1.0e-8}
    max_grad_norm: {to: ALGO.max_grad_norm, default: 1.0, rule: gradient_clip}
  unsupported:
    the optimizer takes no other arguments: optim_args optim_target_modules
    a loss is normalised over the whole update: average_tokens_across_devices=true
    the labels are not smoothed: label_smoothing_factor

- translated:  # validation and records
    eval_strategy:
      {to: data.val_dataset_key ALGO.val_period, default: "no", rule: validation, note: "with `epoch`, only the last step is validated"}
    eval_steps: {part: ALGO.val_period}
    logging_steps: {part: ALGO.val_period, default: 10, note: every step is logged}
    eval_on_start: {to: ALGO.val_at_start, default: false}
    output_dir: {to: logger.log_dir checkpoint.export_final, rule: output, note: the trained model is `model` in it}
    save_strategy: {part: checkpoint.save_freq, default: steps}
    save_steps: {to: checkpoint.save_freq, default: 500, rule: save_period, when: {save_strategy: [steps]}}
    save_total_limit: {to: checkpoint.keep_last, none: [0]}
    save_only_model: {to: checkpoint.save_optimizer, values: {true: false, false: true}}
    resume_from_checkpoint: {to: checkpoint.load_path, rule: resume, note: it must be a checkpoint of this library}
    run_name: {to: name, rule: run_name}
    report_to: {to: logger.wandb.enabled, rule: report_to, note: and so for each tracker}
    (project|wandb_project): {to: logger.wandb.project, rule: project}
    wandb_entity: logger.wandb.entity
    wandb_run_group: logger.wandb.group
    trackio_space_id: logger.trackio.space_id
  without_effect:
    "nothing is uploaded until you run `nemo-rl export --push-to-hub`": >-
      push_to_hub hub_* log_completions_hub_repo trackio_(bucket|static_space)_id
    each step's metrics and rollouts are written to the run folder: >-
      logging_(strategy|first_step|nan_inf_filter|dir) log_(on_each_node|level|level_replica) disable_tqdm debug
      include_(num_input_tokens_seen|tokens_per_second|for_metrics) skip_memory_metrics log_completions log_multimodal
      num_completions_to_print (|wandb_)log_unique_prompts generate_during_eval
    validation takes its rows at once: >-
      per_device_eval_batch_size eval_(delay|do_concat_batches|use_gather_object|accumulation_steps) prediction_loss_only
      batch_eval_metrics eval_packing
    TRL's scripts do not read it: do_(train|eval|predict) overwrite_output_dir
    checkpoints have a format of their own, and a stopped run saves: >-
      save_(on_each_node|safetensors) enable_jit_checkpoint restore_callback_states_from_checkpoint
    it belongs to an unsupported feature: metric_for_best_model greater_is_better
  unsupported:
    set checkpoint.save_best, and export the checkpoint `best`: load_best_model_at_end

# Keys that several trainers have, each with a meaning of its own.
- translated:
    loss_type:
      {to: dpo.preference_loss ALGO.loss.name ALGO.loss.aggregation, rule: loss, when: {trainer: [sft, dpo, kto, cpo, grpo]}}
    beta:
      to: dpo.beta kto.beta ALGO.kl_coeff ALGO.kl_reward.coeff ALGO.teacher.divergence
      rule: beta
      when: {trainer: [dpo, kto, orpo, cpo, grpo, rloo, distillation, gkd]}
    max_prompt_length:
      to: data.max_prompt_length data.tokenization.max_prompt_length
      rule: prompt_length
      when: {trainer: [dpo, kto, orpo, cpo, grpo, rloo]}
      note: "until 0.27, TRL's DPO also gave a chat a second end token, which is left out here"
    max_completion_length:
      to: generation.max_new_tokens policy.max_seq_len
      rule: completion_length
      when: {trainer: [dpo, kto, orpo, cpo, grpo, rloo, distillation]}
- when: {trainer: [sft, dpo, kto, orpo, cpo, reward, gkd]}
  translated:
    max_length: {to: policy.max_seq_len, default: 1024, always: true, rule: row_length}
- when: {trainer: [sft, dpo, kto, orpo, cpo]}
  translated:
    truncation_mode: {to: data.tokenization.truncation_side, default: keep_start, rule: truncation}
- when: {trainer: [dpo, kto, grpo, rloo]}
  translated:
    sync_ref_model: {to: ALGO.reference.refresh, rule: refresh, note: only in RL and with a ref_model_mixup_alpha of 1}
    ref_model_mixup_alpha: {part: ALGO.reference.refresh, default: 0.6}
    ref_model_sync_steps: {part: ALGO.reference.refresh, default: 512}
- when: {trainer: [dpo, kto]}
  without_effect:
    the reference's log-probs are always computed first: precompute_ref_(log_probs|batch_size)

- when: {trainer: [sft]}
  translated:
    assistant_only_loss: {to: sft.train_on, default: false, values: {true: all, false: every_token}}
    dataset_text_field: {to: data.text_key, none: [text]}
    dataset_kwargs.add_special_tokens: data.tokenization.add_special_tokens
    completion_only_loss: {to: "", rule: completion_only}
    packing: {to: sft.batch_unit, rule: packing}
    packing_strategy: {part: sft.batch_unit, default: bfd, note: "bfd or ffd, which keep rows whole"}
  without_effect:
    it belongs to an unsupported feature: dataset_kwargs.append_concat_token
  unsupported:
    rows are messages or text: dataset_kwargs.*

- when: {trainer: [dpo, cpo]}
  translated:
    label_smoothing: {to: dpo.label_smoothing, default: 0.0, rule: label_smoothing}
- when: {trainer: [dpo]}
  translated:
    loss_weights: {part: dpo.preference_loss_weight}
  without_effect:
    it belongs to an unsupported feature: f_alpha_divergence_coef discopop_tau
  unsupported:
    the margin is the plain difference of log-ratios: f_divergence_type=reverse_kl ld_alpha use_weighting reference_free
    set dpo.sft_loss_weight, which averages within each response: rpo_alpha
- when: {trainer: [cpo]}
  translated:
    simpo_gamma: {to: dpo.simpo_gamma, default: 0.5, when: {loss_type: [simpo]}}
    cpo_alpha: {to: dpo.sft_loss_weight, default: 1.0}
  unsupported:
    SimPO's reward is the mean log-prob: alpha
- when: {trainer: [kto]}
  translated:
    desirable_weight: {to: kto.desirable_weight, default: 1.0}
    undesirable_weight: {to: kto.undesirable_weight, default: 1.0}
- when: {trainer: [reward]}
  translated:
    center_rewards_coefficient: rm.center_coeff

- when: {trainer: [grpo, rloo, distillation, gkd]}
  translated:
    temperature: {to: generation.temperature ALGO.val_generation.temperature, default: 1.0, rule: temperature}
- when: {trainer: [grpo, rloo, distillation]}
  translated:
    top_p: {to: generation.top_p ALGO.val_generation.top_p, default: 1.0, rule: both}
    top_k: {to: generation.top_k ALGO.val_generation.top_k, default: 0, none: [0, -1], rule: both}
    min_p: generation.min_p
    repetition_penalty: {to: generation.repetition_penalty, default: 1.0}
    chat_template_kwargs.*: policy.chat_template_kwargs.*
    generation_kwargs.presence_penalty: generation.presence_penalty
    generation_kwargs.frequency_penalty: generation.frequency_penalty
    generation_kwargs.(min_tokens|min_new_tokens): generation.min_new_tokens
    generation_kwargs.(stop|stop_strings): {to: generation.stop_strings, rule: listed}
    use_vllm: {part: ALGO.importance_sampling.level, default: false, note: vLLM samples on GPUs if it is installed}
    vllm_tensor_parallel_size: {to: generation.vllm_cfg.tensor_parallel_size, default: 1, when: use_vllm}
    vllm_max_model_length: {part: policy.max_seq_len}
  without_effect:
    the engines start on the trainer's GPUs, and the memory planner sizes them: >-
      vllm_(mode|model_impl|enable_sleep_mode|group_port|gpu_memory_utilization|device|dtype|enable_prefix_caching)
      vllm_server_* cache_implementation use_transformers_(continuous_batching|paged)
      transformers_continuous_batching_config*
    a config of TRL's names no tools, and ALGO.env.tools adds them: max_tool_calling_iterations
  unsupported:
    sampling is not constrained: vllm_(structured_outputs|guided_decoding)_regex
    the generation section has the options of sampling: generation_kwargs.*

- when: {trainer: [grpo, rloo]}
  translated:
    num_generations: {to: ALGO.num_generations_per_prompt ALGO.num_prompts_per_step, rule: generations}
    num_generations_eval: {part: ALGO.val_generation.num_generations_per_prompt}
    (generation_batch_size|steps_per_generation): {part: ALGO.num_prompts_per_step}
    num_iterations: {to: ALGO.num_epochs_per_step, default: 1}
    reward_funcs: {to: ALGO.env.rewards, default: null, always: true, rule: rewards}
    (reward_weights|reward_model_name_or_path): {part: ALGO.env.rewards}
    epsilon: {part: ALGO.clip_ratio ALGO.loss.clip_low, default: 0.2}
    epsilon_high: {part: ALGO.loss.clip_high ALGO.loss.max_ratio}
    mask_truncated_completions: {to: ALGO.shaping.mask_truncated, default: false}

- when: {trainer: [grpo]}
  translated:
    importance_sampling_level: {part: ALGO.loss.name, default: token}
    delta: {part: ALGO.loss.dual_clip_ratio}
    sapo_temperature_pos: {to: ALGO.loss.tau_pos, default: 1.0, when: {loss_type: [sapo]}}
    sapo_temperature_neg: {to: ALGO.loss.tau_neg, default: 1.05, when: {loss_type: [sapo]}}
    scale_rewards:
      to: ALGO.advantage.normalize
      default: group
      always: true
      values: {group: true, true: true, none: false, false: false, null: false}
      when: {multi_objective_aggregation: [sum_then_normalize]}
    multi_objective_aggregation:
      to: ALGO.advantage.name
      default: sum_then_normalize
      values:
        {sum_then_normalize: grpo, normalize_then_sum: {ALGO.advantage.name: gdpo, ALGO.advantage.whiten_over: episodes}}
    use_bias_correction_kl: {to: ALGO.kl_weighting, default: true, values: {true: old, false: none}, when: beta}
    entropy_coef: {to: ALGO.entropy_coeff ALGO.loss.penalty_aggregation, default: 0.0, rule: entropy}
    vllm_importance_sampling_correction: {part: ALGO.importance_sampling.level, default: true}
    vllm_importance_sampling_mode:
      to: ALGO.importance_sampling.level ALGO.importance_sampling.mode
      default: sequence_mask
      rule: correction
      when: [use_vllm, vllm_importance_sampling_correction]
    vllm_importance_sampling_clip_max: {part: ALGO.importance_sampling.max, default: 3.0}
    vllm_importance_sampling_clip_min: {part: ALGO.importance_sampling.min}
  without_effect:
    it belongs to an unsupported feature: vespo_* entropy_(coef_min|coef_max|coef_delta|target)
  unsupported:
    the head computes in policy.precision: cast_lm_head_to_fp32
    tokens are not chosen by their entropy: top_entropy_quantile=1.0
    the entropy's weight is constant: use_adaptive_entropy
    set ALGO.rejection, whose bounds hold whatever the advantage's sign: off_policy_mask_threshold

- when: {trainer: [rloo]}
  translated:
    normalize_advantages:
      {to: ALGO.advantage.whiten, values: {true: {ALGO.advantage.whiten: true, ALGO.advantage.whiten_over: episodes}, false: {}}}
    reward_clip_range: {to: ALGO.shaping.min ALGO.shaping.max, rule: reward_bounds}

- when: {trainer: [gkd]}
  translated:
    lmbda: {to: sft.train_on, default: 0.5, rule: share_of_samples, note: "0 runs as sft with a teacher, and 1 as distill"}
    max_new_tokens: {to: generation.max_new_tokens, default: 128, when: lmbda}
  unsupported:
    "write the teacher's replies with `nemo-rl generate`, and train on those": seq_kd
- when: {trainer: [distillation, gkd]}
  translated:
    teacher_model_name_or_path: {to: ALGO.teacher.model_name, rule: teacher}
    teacher_model_revision: {part: ALGO.teacher.model_name, when: {trainer: [distillation]}}
  without_effect:
    the teacher computes as the student does: teacher_model_init_kwargs.(dtype|attn_implementation|trust_remote_code)
  unsupported:
    set ALGO.teacher.hf_config_overrides: teacher_model_init_kwargs.*
