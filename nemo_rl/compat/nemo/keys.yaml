# NVIDIA's NeMo RL. ../table.py describes the form. Its recipes spell out their defaults, through `defaults:`.
title: NVIDIA's NeMo RL
entry_points: run_(grpo|ppo|sft|dpo|rm|distillation|eval)
spells_out_defaults: true

spellings:
  policy.automodel_cfg: policy.dtensor_cfg
  value.automodel_cfg: value.dtensor_cfg
  checkpointing.save.: checkpointing.
  generation.: policy.generation.
  generation.model_name: policy.model_name
  tokenizer.: policy.tokenizer.
  ppo.async_ppo: ppo.async_grpo

features:
  checkpointing.pretrained_checkpoint.* policy.generation.colocated.*: []
  env.nemo_gym.*: env.should_use_nemo_gym

groups:
- translated:
    entry_point: {to: "", rule: entry_point}
    cluster.num_nodes: cluster.num_nodes
    cluster.gpus_per_node: cluster.gpus_per_node
    policy.tokenizer.name: {to: policy.tokenizer_name, rule: tokenizer}
    policy.tokenizer.chat_template: {to: policy.chat_template, rule: chat_template, values: {null: plain}, when: &own_chat "!env.should_use_nemo_gym"}
    policy.tokenizer.chat_template_kwargs.*: {to: policy.chat_template_kwargs.*, when: *own_chat}
    policy.max_total_sequence_length: {to: policy.max_seq_len, rule: sample_length, note: in RL it is the engine's limit}
    policy.precision: {to: policy.precision, rule: precision}
    policy.router_replay.enabled:
      {to: ALGO.router_replay, default: false, rule: replay, when: {ALGO: [grpo, ppo, distill]}}
    teacher.model_name: distill.teacher.model_name
    teacher.hf_config_overrides.*: {to: distill.teacher.hf_config_overrides.*, rule: model_setting}
    on_policy_distillation.enabled: {to: distill.teacher.model_name, rule: opd_teacher, note: all agents must have one teacher}
    on_policy_distillation.teacher_model_by_agent_name.*: {part: distill.teacher.model_name}
    value_loss_fn.cliprange: {to: ppo.value_clip_ratio, none: [0]}
    async_rl.sampler.name: {to: ALGO.max_staleness, rule: staleness, note: in_order or weight_fifo}
    async_rl.sampler.max_(lookahead|staleness)_versions: {part: ALGO.max_staleness, default: 1}
  without_effect:
    it concerns ports, placement or how data moves between processes: >-
      cluster.(master_port_range_*|segment_size) data_plane.* rollout_checkpointing.* rollout_recovery.*
    it chooses an implementation of the tokenizer: policy.tokenizer.(use_fastokens|is_tokenizer_processor)
    the teacher has the policy's tokenizer, layout and budget, and is not trained: >-
      teacher.* on_policy_distillation.non_colocated_teachers.*
    every row has the same teacher: >-
      on_policy_distillation.(default_teacher_alias|strict_agent_name_match|deduplicate_shared_teacher_checkpoints)
    NeMo RL does not read it: on_policy_distillation.(use_orm_advantage|orm_advantage_weight)
    the critic reads the policy's tokens, in its precision: value.(tokenizer.*|max_total_sequence_length|precision)
    it belongs to a feature that is off or replaced: >-
      token_capture.* policy.(draft.*|quant_*)
    it sizes queues, or says how failures are retried: >-
      async_rl.(diagnostics|generation_fleet_health.*|generation_router.*|rollout_failure.*|stall_watchdog.*)
      async_rl.(max_buffered_rollouts|max_inflight_prompts|min_groups_for_streaming_train|recompute_kv_cache_*)
    only the recipe's other keys read it: _teachers.*
    quantised files are always read as full weights: policy.dequantize_base_checkpoint
  replaced:
    the policy samples alone, and no draft model is trained beside it: policy.draft.enabled
    the teacher computes in the policy's precision: teacher.megatron_cfg.fp8_cfg.enabled
  unsupported:
    set env.agent for an agent of your own: token_capture.enabled
    training does not simulate a quantised model: (policy|teacher|policy.generation).quant_cfg policy.generation.real_quant
    a run has one teacher, with the policy's vocabulary: teachers
    convert it to a Hugging Face model, and name that in policy.model_name: checkpointing.pretrained_checkpoint.*
    it is no file here: defaults.*

- under: (sft|dpo|rm|grpo|ppo|distillation)
  translated:
    max_num_epochs: {to: ALGO.max_num_epochs data.drop_last, rule: epochs}
    max_num_steps: {to: ALGO.max_num_steps, none: [-1, 0]}
    val_period: {to: ALGO.val_period, none: [-1, 0]}
    val_at_start: ALGO.val_at_start
    seed: seed
  without_effect:
    validation runs every val_period steps and after the last: val_at_end val_start_at

- under: (sft|dpo|rm)
  translated:
    val_batches: {to: data.val_max_samples, rule: validation_batches, note: times val_global_batch_size}
    val_global_batch_size: {part: data.val_max_samples}
  without_effect:
    a pass without gradients uses the training budget: val_micro_batch_size

- translated:
    sft.only_unmask_final: {to: sft.train_on, values: {true: last, false: all}}
    dpo.reference_policy_kl_penalty: {to: dpo.beta, note: "it is DPO's temperature, not our key of that name"}
    dpo.preference_average_log_probs: dpo.preference_average_log_probs
    dpo.sft_average_log_probs: dpo.sft_average_log_probs
    dpo.preference_loss_weight: dpo.preference_loss_weight
    dpo.sft_loss_weight: dpo.sft_loss_weight
    dpo.preference_loss: {to: dpo.preference_loss, values: {dpo: dpo, ipo: ipo}}
    distillation.topk_logits_k: distill.teacher.top_k
    ppo.ppo_epochs: {to: ppo.num_epochs_per_step ppo.critic.num_epochs_per_step, rule: both}
    ppo.critic_ppo_epochs: ppo.critic.num_epochs_per_step
    ppo.policy_training_start_step: ppo.critic_warmup
    eval.metric: {to: eval.pass_k, values: {pass@k: {}, pass@1: {}}}
    eval.k_value: {to: eval.pass_k, rule: listed}
    eval.num_tests_per_prompt: eval.num_tests_per_prompt
    eval.seed: eval.seed
    eval.save_path: logger.log_dir
  unsupported:
    name the critic in ppo.critic.model_name: ppo.warm_start_value_checkpoint

- under: (grpo|ppo|distillation)
  translated:
    num_prompts_per_step: ALGO.num_prompts_per_step
    num_generations_per_prompt: ALGO.num_generations_per_prompt
    max_rollout_turns: {to: ALGO.env.max_turns, none: [1], when: *own_chat}
    max_val_samples: {to: data.val_max_samples, none: [0], rule: validation_rows}
    val_num_generations_per_prompt: {part: ALGO.val_generation.num_generations_per_prompt}
    adv_estimator.name: {to: ALGO.advantage.name, rule: estimator, note: "grpo, gdpo, gae, reinforce_plus_plus, or opd, which is run by `nemo-rl distill`"}
    adv_estimator.(minus_baseline|reward_weights): {part: ALGO.advantage.name}
    (|adv_estimator.)normalize_rewards: {to: ALGO.advantage.normalize, when: &grpo {.adv_estimator.name: [null, grpo, gdpo]}}
    (|adv_estimator.)use_leave_one_out_baseline: {to: ALGO.advantage.leave_one_out, when: *grpo}
    adv_estimator.gae_gamma: {to: ALGO.advantage.gamma, when: &gae {.adv_estimator.name: [gae]}}
    adv_estimator.gae_lambda: {to: ALGO.advantage.lam ALGO.advantage.return_lam, rule: lambdas, when: *gae}
    adv_estimator.(gae_lambda_policy|gae_lambda_value|length_adaptive_alpha): {part: ALGO.advantage.lam}
    adv_estimator.normalize_advantages: {to: ALGO.advantage.whiten, when: *gae}
    advantage_clip_low: {to: ALGO.advantage.min, rule: advantage_bound}
    advantage_clip_high: {to: ALGO.advantage.max, rule: advantage_bound}
    overlong_filtering: ALGO.shaping.mask_truncated
    use_dynamic_sampling: {to: ALGO.dynamic_sampling.mode, values: {true: filter, false: none}}
    dynamic_sampling_max_gen_batches: {to: ALGO.dynamic_sampling.max_rounds, when: .use_dynamic_sampling}
    batch_multiplier: {to: ALGO.dynamic_sampling.prompts_per_round, rule: round_size, when: .use_dynamic_sampling}
    reward_shaping.enabled: {to: ALGO.shaping.overlong_buffer, rule: overlong}
    reward_shaping.(overlong_buffer_length|max_response_length): {part: ALGO.shaping.overlong_buffer}
    reward_shaping.(overlong_buffer_penalty|stop_properly_penalty_coef): {part: ALGO.shaping.overlong_penalty}
    reward_scaling.enabled: {to: ALGO.shaping.scale ALGO.shaping.shift, rule: scaling}
    reward_scaling.(source|target)_(min|max): {part: ALGO.shaping.scale}
    seq_logprob_error_threshold: {to: ALGO.rejection.max_error ALGO.rejection.drops, rule: logprob_error}
    async_grpo.enabled: {part: ALGO.max_staleness}
    async_grpo.max_trajectory_age_steps: {to: ALGO.max_staleness, when: .async_grpo.enabled}
  without_effect:
    validation takes its rows at once: val_batch_size
    weights change while requests are in flight, and nothing cached outlives them: async_grpo.*
    it tunes kernels, memory or messages: calculate_advantages_on_gpu skip_reference_policy_logprobs_calculation
    it belongs to an unsupported feature: stop_at_validation_threshold
    NeMo RL does not read it: >-
      use_best_at_k best_at_k_(k|m) use_combined_training combined_training_* dynamic_sampling_oversample_ratio
      penalize_(invalid_tool_call|malformed_thinking) invalid_tool_call_strategy
  unsupported:
    a run ends after its steps: stop_at_validation_metric

- under: loss_fn
  translated:
    reference_policy_kl_penalty:
      {to: ALGO.kl_coeff ALGO.kl_estimator, rule: kl, when: {ALGO: [grpo, ppo, distill]}}
    (reference_policy_kl_type|use_kl_in_reward): {part: ALGO.kl_estimator}
    use_on_policy_kl_approximation: {part: ALGO.kl_weighting}
    kl_output_clamp_value: {part: ALGO.kl_clip, default: 10}
    kl_input_clamp_value:
      {to: "", rule: kl_clamp, when: .reference_policy_kl_penalty, note: "at least 20, at which the exponent is always clamped"}
    token_level_loss: {to: ALGO.loss.name ALGO.loss.aggregation, rule: loss}
    (sequence_level_importance_ratios|use_cispo|disable_ppo_ratio|force_on_policy_ratio): {part: ALGO.loss.name}
    ratio_clip_(min|max|c): {part: ALGO.loss.clip_low ALGO.loss.clip_high}
    use_importance_sampling_correction: {to: ALGO.importance_sampling.level, rule: importance}
    truncated_importance_sampling_(type|ratio|ratio_min): {part: ALGO.importance_sampling.max}
    kl_type: {to: distill.teacher.divergence distill.teacher.estimator, default: mixed, rule: divergence, when: {ALGO: [distill]}}
    mixed_kl_weight: {to: distill.teacher.forward_weight, when: {.kl_type: [mixed]}}
  without_effect:
    it tunes kernels or adds to the logs: metrics_level enable_torch_compile
  unsupported:
    both models' softmaxes are over the same tokens here; see distill.teacher.other_tokens: zero_outside_topk
    write the term in a loss of your own: positive_example_nll_weight seq_logprob_error_in_loss

- under: {policy: policy, value: critic}
  translated:
    model_name: {to: ROLE.model_name, rule: model, always: true}
    hf_config_overrides.*: {to: ROLE.hf_config_overrides.*, rule: model_setting}
    hf_config_overrides.rope_scaling.factor: {to: ROLE.hf_config_overrides, rule: scaled_context, note: the context grows by it}
    train_global_batch_size: {to: UPDATE.global_batch_size, rule: update_size, note: samples or pairs}
    train_micro_batch_size: {to: UPDATE.micro_batch_size, when: ["!.sequence_packing.enabled", "!.dynamic_batching.enabled"]}
    (sequence_packing|dynamic_batching).enabled: {part: ROLE.max_tokens_per_micro_batch}
    sequence_packing.train_mb_tokens: {to: ROLE.max_tokens_per_micro_batch, when: .sequence_packing.enabled}
    dynamic_batching.train_mb_tokens: {to: ROLE.max_tokens_per_micro_batch, when: .dynamic_batching.enabled}
    max_grad_norm: {to: UPDATE.max_grad_norm, rule: gradient_clip}
    activation_checkpointing_enabled: ROLE.gradient_checkpointing
    fsdp_offload_enabled: {to: ROLE.dtensor_cfg.cpu_offload, values: {true: true, false: {}}}
    dtensor_cfg.enabled: {to: ROLE.megatron_cfg.enabled, values: {true: {}, false: {}}}
    megatron_cfg.enabled: ROLE.megatron_cfg.enabled
    reward_model_cfg.enabled: {to: "", values: {true: {}, false: {}}}
    reward_model_cfg.reward_model_type: {to: "", values: {bradley_terry: {}, regression: {}}}
  without_effect:
    a pass without gradients uses the training budget: >-
      (logprob|generation)_batch_size (sequence_packing|dynamic_batching).logprob_mb_tokens
    samples are always packed: (sequence_packing|dynamic_batching).* make_sequence_length_divisible_by
    it tunes kernels, memory or messages: logprob_chunk_size offload_* refit_buffer_size_gb disable_modelopt_layer_spec

- under: {policy: policy, value: critic}
  when: "!.megatron_cfg.enabled"
  translated:
    optimizer.name: {to: UPDATE.optimizer, rule: optimizer}
    optimizer.kwargs.lr: UPDATE.learning_rate
    optimizer.kwargs.weight_decay: UPDATE.weight_decay
    optimizer.kwargs.betas: UPDATE.adam_betas
    optimizer.kwargs.eps: UPDATE.adam_eps
    (scheduler|scheduler.name): {to: UPDATE.lr_schedule UPDATE.warmup_steps, rule: torch_schedule}
    scheduler.kwargs.*: {part: UPDATE.lr_schedule}
    dtensor_cfg._v2: {to: ROLE.router_bias_update_rate, rule: bias_rate, note: "Automodel's rate for the model's type"}
    dtensor_cfg.cpu_offload: ROLE.dtensor_cfg.cpu_offload
    dtensor_cfg.activation_checkpointing: ROLE.gradient_checkpointing
    dtensor_cfg.tensor_parallel_size: ROLE.dtensor_cfg.tensor_parallel_size
    dtensor_cfg.context_parallel_size: ROLE.dtensor_cfg.context_parallel_size
    dtensor_cfg.expert_parallel_size: ROLE.dtensor_cfg.expert_parallel_size
    dtensor_cfg.dp_replicate_size: {to: ROLE.dtensor_cfg.fsdp_size, rule: replicas}
    dtensor_cfg.automodel_kwargs.use_liger_kernel: ROLE.dtensor_cfg.liger
    dtensor_cfg.automodel_kwargs.freeze_config.freeze_vision_tower: policy.freeze_vision_tower
  without_effect:
    it tunes how the optimizer's state is stored or moved, which follows the precision here: >-
      optimizer.kwargs.(foreach|fused|master_weights|store_param_remainders|exp_avg_dtype|exp_avg_sq_dtype)
    the layout never changes the result, and this part of it is chosen here: >-
      dtensor_cfg.(sequence_parallel|custom_parallel_plan|moe_parallelizer.*)
    it tunes kernels, memory or messages: >-
      dtensor_cfg.(env_vars*|clear_cache_every_n_steps|distributed_timeout_minutes|hybridep_*|defer_fsdp_grad_sync)
      dtensor_cfg.automodel_kwargs.(backend.*|use_sdpa_patching|force_hf|attn_implementation)
    checkpoints have one format for both backends: dtensor_cfg.checkpoint.*
    sound is not read: dtensor_cfg.automodel_kwargs.freeze_config.freeze_audio_tower
  unsupported:
    a router chooses its own experts: dtensor_cfg.automodel_kwargs.backend.fake_balanced_gate
    name the weights in policy.frozen: dtensor_cfg.automodel_kwargs.freeze_config.(freeze_modules|freeze_language_model)

- under: {policy.dtensor_cfg.lora_cfg: policy, policy.megatron_cfg.peft: policy, value.dtensor_cfg.lora_cfg: critic, value.megatron_cfg.peft: critic}
  translated:
    enabled: {to: ROLE.lora.rank, rule: lora}
    (dim|alpha|dropout|dropout_position|target_modules|exclude_modules|match_all_linear): {part: ROLE.lora}
    (lora_A_init|lora_A_init_method|lora_B_init_method|restore_from): {part: ROLE.lora}
  without_effect:
    it tunes kernels, memory or messages: use_triton a2a_experimental lora_dtype

- {include: "../shared.yaml:megatron_sizes", under: {policy.megatron_cfg: policy, value.megatron_cfg: critic}}
- under: {policy.megatron_cfg: policy, value.megatron_cfg: critic}
  when: .enabled
  translated:
    activation_checkpointing: ROLE.gradient_checkpointing
    fine_grained_activation_offloading: ROLE.offload.activations
    freeze_moe_router: {to: ROLE.frozen, rule: frozen_routers}
    moe_router_load_balancing_type: {to: "", rule: balancing, none: [none], note: with moe_aux_loss_coeff}
    moe_aux_loss_coeff: {part: ROLE.megatron_cfg.transformer_config_kwargs}
    moe_router_bias_update_rate: {to: ROLE.router_bias_update_rate, rule: bias_rate}
    mtp_num_layers: {to: "", default: as in the model, rule: extra_heads, note: the heads must be detached or have no loss}
    mtp_detach_heads: {part: "", default: false}
    mtp_loss_scaling_factor: {part: "", default: 0.1}
    freeze_config.freeze_vision_model: policy.freeze_vision_tower
    model_overrides.*: ROLE.megatron_cfg.transformer_config_kwargs.*
    checkpoint.async_save: checkpoint.save_in_background
    optimizer.optimizer: {to: UPDATE.optimizer, values: {adam: {}, muon: muon, dist_muon: muon}}
    optimizer.muon_momentum: {to: UPDATE.muon_momentum, when: &muon {.optimizer.optimizer: [muon, dist_muon]}}
    optimizer.muon_nesterov: {to: UPDATE.muon_nesterov, default: false, when: *muon}
    optimizer.muon_use_nesterov: {to: UPDATE.muon_nesterov, when: *muon}
    optimizer.muon_extra_scale_factor: {to: UPDATE.muon_scale, default: 1.0, when: *muon}
    optimizer.lr: UPDATE.learning_rate
    optimizer.weight_decay: UPDATE.weight_decay
    optimizer.adam_beta1: {to: UPDATE.adam_betas, rule: megatron_betas}
    optimizer.adam_beta2: {part: UPDATE.adam_betas, default: 0.999}
    optimizer.adam_eps: UPDATE.adam_eps
    optimizer.clip_grad: {to: UPDATE.max_grad_norm, rule: gradient_clip}
    optimizer.optimizer_cpu_offload: ROLE.offload.optimizer
    scheduler.lr_decay_style: {to: UPDATE.lr_schedule UPDATE.warmup_steps, rule: megatron_schedule}
    (optimizer.min_lr|scheduler.lr_decay_iters|scheduler.lr_warmup_iters|scheduler.lr_warmup_init): {part: UPDATE.lr_schedule}
    scheduler.start_weight_decay: UPDATE.weight_decay
  without_effect:
    it tunes kernels, memory or messages: >-
      *_fusion use_fused_* fused_linear_* empty_unused_memory_level recompute_* offload_modules pipeline_dtype env_vars*
      defer_fp32_logits fp32_lm_head flash_attention_version attention_backend use_gloo_process_groups
      moe_(router_dtype|per_layer_logging|enable_deepep|token_dispatcher_type|shared_expert_overlap|grouped_gemm)
      distributed_data_parallel_config.* distributed_timeout_minutes cuda_graph_* moe_flex_dispatcher_backend *hybridep_*
      inference_* transformer_impl moe_pad_experts_for_cuda_graph_inference
    NeMo RL does not read it: >-
      calculate_per_token_loss cp_normalize do_not_average_loss scale_loss_by_dp_cp_size moe_router_enable_expert_bias
      scheduler.override_opt_param_scheduler track_moe_metrics first_last_layers_bf16 num_layers_at_(start|end)_in_bf16
    NeMo RL sets it to the run's length: train_iters
    a run on text holds no image encoder: freeze_config.freeze_vision_projection
    weights are read from the Hugging Face model: force_reconvert_from_hf converter_type checkpoint.*
    it tunes how the optimizer's state is stored or moved, which follows the precision here: >-
      optimizer.(bf16|fp16|params_dtype|sgd_momentum|use_distributed_optimizer|use_precision_aware_optimizer)
      optimizer.(optimizer_offload_fraction|overlap_cpu_optimizer_d2h_h2d)
    each matrix is orthogonalised whole, wherever its shards are: optimizer.muon_(tp_mode|fp32_matmul_prec)
    it belongs to a feature that is off or replaced: mtp_* fp8_cfg.* scheduler.end_weight_decay
  replaced:
    training is in bf16, fp16 or fp32: fp8_cfg.enabled
  unsupported:
    name the weights in policy.frozen: freeze_config.freeze_language_model
    Muon has torch's iteration and scale here, with AdamW beside it: >-
      optimizer.muon_num_ns_steps=5 optimizer.muon_scale_mode=spectral optimizer.muon_split_qkv=true
    the weight decay is constant: scheduler.weight_decay_incr_style=constant

- under: policy.generation
  when: &samples {ALGO: [grpo, ppo, distill, eval]}
  translated:
    backend: {to: generation.backend, rule: backend, note: "vllm is auto, which is vLLM on GPUs"}
    max_new_tokens: {to: generation.max_new_tokens, rule: response_length}
    temperature: {to: generation.temperature, rule: temperature, note: validation samples alike unless val_temperature is set}
    top_p: generation.top_p
    top_k: {to: generation.top_k, none: [-1, 0]}
    val_(temperature|top_p|top_k): {part: ALGO.val_generation}
    stop_token_ids: {to: generation.eos_token_id, when: *own_chat}
    stop_strings: {to: generation.stop_strings, when: *own_chat}
    mcore_generation_config.max_model_len: {part: policy.max_seq_len}
    colocated.enabled: {to: generation.cluster, rule: own_devices, note: they are taken from the cluster's}
    colocated.resources.(gpus_per_node|num_nodes): {part: generation.cluster}
  without_effect:
    it concerns ports, placement or how data moves between processes: >-
      port_range_* refit_* num_prompts_per_step use_async_rollouts
    it tunes an engine that is not used here: mcore_generation_config.* dynamo_cfg.* trtllm_cfg.* trtllm_kwargs.*
    it belongs to an unsupported feature: real_quant_*

- include: "../shared.yaml:engine"
  under: policy.generation.(vllm_cfg|vllm_kwargs)
  when: &vllm [*samples, {policy.generation.backend: [null, vllm, hf, megatron, trtllm, dynamo]}]
- under: policy.generation
  when: *vllm
  translated:
    vllm_cfg.max_model_len: {part: policy.max_seq_len}
    vllm_cfg.precision: {to: ENGINE.dtype, rule: engine_precision}
    vllm_cfg.tensor_parallel_size: ENGINE.tensor_parallel_size
    vllm_cfg.pipeline_parallel_size: ENGINE.pipeline_parallel_size
    vllm_cfg.expert_parallel_size: {to: ENGINE.expert_parallel_size, rule: experts}
    vllm_kwargs.*: ENGINE.engine_kwargs.*
  without_effect:
    it concerns ports, placement or how data moves between processes: vllm_cfg.(*_refit_*|refit_*|expose_http_server|sleep_level)
    it tunes kernels or adds to the logs: >-
      vllm_cfg.(use_tqdm|use_deep_gemm|*vllm_metrics_logger*|env_vars*|fp32_lm_head)
      vllm_kwargs.(attention_backend|attention_config.*|moe_backend|mamba_cache_mode)
    NeMo RL does not read it: vllm_cfg.(enable_expert_parallel|enforce_monotonicity|enable_thinking)
    the engine gets and returns tokens: vllm_cfg.(http_server_serving_chat_kwargs*|reasoning_parser_plugin) vllm_kwargs.tokenizer
    nothing that is cached outlives its weights: vllm_cfg.reset_encoder_cache_after_weight_update
    it belongs to a feature that is off or replaced: >-
      vllm_cfg.(num_first_layers_in_bf16|num_last_layers_in_bf16|is_mx|quantization_ignored_layer_kws|pow2_*)
      vllm_kwargs.speculative_config.*
  replaced:
    the engine computes in the trainer's precision: vllm_cfg.kv_cache_dtype=auto
    the policy samples alone, with no draft: vllm_kwargs.speculative_config.num_speculative_tokens

- under: policy.generation.trtllm_cfg
  when: [*samples, {policy.generation.backend: [trtllm]}]
  translated:
    tensor_parallel_size: ENGINE.tensor_parallel_size
    gpu_memory_utilization: ENGINE.gpu_memory_utilization
    max_batch_size: generation.max_num_seqs
    max_model_len: {part: policy.max_seq_len}

- under: policy.generation.sglang_cfg
  when: [*samples, {policy.generation.backend: [sglang]}]
  translated:
    dtype: {to: ENGINE.dtype, rule: engine_precision}
    tp_size: ENGINE.tensor_parallel_size
    pp_size: ENGINE.pipeline_parallel_size
    ep_size: ENGINE.expert_parallel_size
    mem_fraction_static: ENGINE.gpu_memory_utilization
    max_running_requests: generation.max_num_seqs
    disable_cuda_graph: ENGINE.enforce_eager
    context_length: {part: policy.max_seq_len}
  without_effect:
    the engine is set up for training here: >-
      model_path dp_size allow_auto_truncate skip_server_warmup disable_piecewise_cuda_graph sglang_(server|router)_config.*
    all seeds derive from `seed`: random_seed

- translated:
    data.max_input_seq_length: {to: data.max_prompt_length data.tokenization.truncation_side, rule: input_length, note: longer rows are dropped}
    data.shuffle: data.shuffle
    data.(add_bos|add_eos): {part: policy.chat_template}
    data.(|train.|default.)dataset_name: {to: data.dataset_name, rule: data}
    data.train: {to: data.dataset_name, rule: data}
    data.validation: {part: data.val_dataset_name}
    ? data.(|train.|default.|validation.)(split|seed|data_path|split_validation_size|repeat|max_samples|prompt_file|system_prompt_file|system_prompt)
    : {part: data}
    ? data.(|train.|default.|validation.)(input_key|output_key|chat_key|prompt_key|chosen_key|rejected_key|problem_key|solution_key|subset)
    : {part: data}
    data.(train_data_path|val_data_path|train_split|val_split|validation.dataset_name|test_size): {part: data}
    data.(|train.|default.|validation.)processor:
      {to: "", values: {math_hf_data_processor: {}, math_data_processor: {}, sft_processor: {}, preference_preprocessor: {}, nemo_gym_data_processor: {}}}
    data.(|train.|default.|validation.)env_name: {to: ALGO.env.reward, rule: environment, when: &scores {ALGO: [grpo, ppo, eval]}}
    env.reward_model.model_name: {part: ALGO.env.reward}
    env.math.math_verify_impl: {to: ALGO.env.reward, rule: reward, when: *scores}
    env.math.verifier_type: {to: ALGO.env.reward, rule: verifier, when: *scores, note: "of several answers, the last counts here"}
    env.math.num_workers: {to: ALGO.env.num_workers, when: *scores}
  without_effect:
    a reply is trained after the template's cue: data.add_generation_prompt
    rows are read and tokenised before the first step: data.num_workers
    longer rows are dropped: data.filter_overlong_prompts
    the file's format is told by its name: data.file_format
    NeMo RL does not read it: env.math.enable env.dapo.num_workers
    the reward model takes turns on the policy's devices, in its layout and precision: >-
      env.reward_model.(processor|tokenizer.name|precision|batch_size|max_model_len|offload_*|resources.*|max_grad_norm)
      env.reward_model.(dtensor_cfg|reward_model_cfg|dynamic_batching|sequence_packing).*
    each reward has processes of its own: env.(math_multi_reward|code_jaccard).num_workers
    there is no other: env.math_multi_reward.math_verify_impl
    it belongs to an unsupported feature: data.(num_prompts_per|custom)_dataloader
  unsupported:
    set data.dataset_weights: data.use_multiple_dataloader
    name the reward model's files in model_name: env.reward_model.checkpoint_path

- translated:
    env.should_use_nemo_gym: {to: ALGO.env.name, rule: gym, when: *samples}
- when: env.should_use_nemo_gym
  translated:
    env.should_mask_flagged_samples: ALGO.env.nemo_gym.mask_flagged
    sif_dir: {to: "", rule: container_folder}
    grpo.invalid_tool_call_advantage: {to: ALGO.shaping.advantage_if.malformed_call, rule: fixed_advantage}
    grpo.malformed_thinking_advantage: {to: ALGO.shaping.advantage_if.stray_reasoning_mark, rule: fixed_advantage}
    reward_penalties.penalize_(duplicated_reasoning|empty_final_answer|malformed_think_tag): {to: ALGO.shaping.zero_if, rule: zeroing}
    reward_penalties.token_ids.unwanted: {to: ALGO.shaping.zero_if_tokens, when: reward_penalties.penalize_unwanted_tokens}
    reward_penalties.penalize_unwanted_tokens: {part: ALGO.shaping.zero_if_tokens}
    policy.generation.vllm_cfg.http_server_serving_chat_kwargs.chat_template: {to: policy.chat_template, rule: served_template}
    ? policy.generation.(vllm_cfg.http_server_serving_chat_kwargs|trtllm_cfg).(default_|)chat_template_kwargs.*
    : {to: policy.chat_template_kwargs.*, rule: served_variable}
  without_effect:
    the marks of reasoning are the chat template's: reward_penalties.token_ids.think_(open|close) env.nemo_gym.thinking_tags
    rollouts are always written to the run folder: env.should_log_nemo_gym_responses
  unsupported:
    give the template as policy.chat_template: policy.generation.dynamo_cfg.worker_args.custom_jinja_template
- under: env.nemo_gym
  when: env.should_use_nemo_gym
  translated:
    "*": {part: "", note: it goes into env.nemo_gym.config}
    num_gpu_nodes: {to: "", rule: gym_gpus}
    invalid_tool_call_patterns: {to: "", rule: call_tags}
    effort_levels.low_string: {to: ALGO.shaping.brevity.marker, rule: brevity}
    effort_levels.low_weight: {part: ALGO.shaping.brevity.weight, default: 0.0}
    effort_levels.low_ub: {part: ALGO.shaping.brevity.length, default: 64000}
    effort_levels.low_penalty: {part: ALGO.shaping.brevity.penalty, default: 1.0}
  without_effect:
    Gym's servers run on one machine, and listen on loopback: use_absolute_ip
    NeMo RL puts its own model in their place: policy_(base_url|api_key|model_name)
    Gym's rows hold only text here: pad_dynamic_image_shapes
  unsupported:
    import without it, and give `nemo-rl generate` the config's env as eval.env: is_trajectory_collection

- translated:  # after the keys that it changes
    value_loss_fn.scale:
      {to: ppo.critic.max_grad_norm ppo.critic.adam_eps, rule: value_scale, note: "AdamW is blind to it, but for these two"}

- under: checkpointing
  translated:
    enabled: {part: checkpoint.save_freq, note: the last step is always saved}
    checkpoint_dir: checkpoint.save_dir
    save_period: {to: checkpoint.save_freq, when: .enabled}
    keep_top_k: {to: checkpoint.keep_last, when: .enabled, note: "the newest are kept, and the best"}
    metric_name: {to: checkpoint.save_best checkpoint.best_metric, rule: best, when: .enabled}
    higher_is_better: {part: checkpoint.best_mode}
    checkpoint_must_save_by: {to: checkpoint.time_limit_minutes, rule: minutes}
    save_optimizer: checkpoint.save_optimizer
    save_consolidated: checkpoint.export_final
  without_effect:
    checkpoints have one format for both backends: model_save_format save_data_plane
    checkpoints to recover from are saved every checkpoint.save_minutes: ft_save_period ft_keep_latest_k

- under: logger
  translated:
    log_dir: {to: logger.log_dir, rule: log_dir}
    wandb_enabled: logger.wandb.enabled
    tensorboard_enabled: logger.tensorboard.enabled
    mlflow_enabled: logger.mlflow.enabled
    swanlab_enabled: logger.swanlab.enabled
    wandb.project: logger.wandb.project
    wandb.name: logger.wandb.name
    wandb.entity: logger.wandb.entity
    wandb.group: logger.wandb.group
    wandb.tags: logger.wandb.tags
    swanlab.project: logger.swanlab.project
    swanlab.name: logger.swanlab.name
    tensorboard.log_dir: logger.tensorboard.log_dir
    mlflow.experiment_name: logger.mlflow.project
    mlflow.run_name: logger.mlflow.name
    mlflow.tracking_uri: logger.mlflow.tracking_uri
  without_effect:
    these figures are always logged: monitor_gpus gpu_monitoring.*
    rollouts and validation's responses are always written to the run folder: num_*_samples_to_print wandb.log_*
