# SkyRL's RL trainers. ../table.py describes the form.
title: SkyRL 0.5
entry_points: (skyrl.*|^examples\..*)main_(?!sft)
packages: {skyrl: "", skyrl_train: train-}

spellings:
  generator.num_inference_engines: generator.inference_engine.num_engines
  generator.inference_engine_: generator.inference_engine.
  generator.remote_inference_engine_urls: generator.inference_engine.external_server_urls
  generator.inference_engine.remote_urls: generator.inference_engine.external_server_urls
  generator.rope_: trainer.rope_
  trainer.use_torch_compile: trainer.policy.use_torch_compile
  trainer.record_memory: trainer.policy.record_memory
  trainer.model_config_kwargs: trainer.policy.model_config_kwargs
  trainer.target_modules: trainer.policy.model.lora.target_modules
  trainer.exclude_modules: trainer.policy.model.lora.exclude_modules
  trainer.algorithm.kl_estimator: trainer.algorithm.kl_estimator_type
  trainer.algorithm.overlong_buffer.: trainer.algorithm.overlong_buffer_
  ? >-
    generator.(backend|model_dtype|run_engines_locally|gpu_memory_utilization|max_num_batched_tokens|max_num_seqs)
    generator.(enable_prefix_caching|enable_chunked_prefill|enforce_eager|async_engine|engine_init_kwargs)
    generator.(weight_sync_backend|weight_transfer_threshold_cuda_ipc_GB|override_existing_update_group)
    generator.(enable_http_endpoint|http_endpoint_host|http_endpoint_port|enable_lora|fully_sharded_loras)
    generator.(vllm_v1_disable_multiproc|served_model_name|enable_ray_prometheus_stats)
    generator.(external_proxy_url|external_server_urls)
  : generator.inference_engine.*

releases:
  train-0.3:
    defaults:
      trainer.placement.policy_num_gpus_per_node: 4
      trainer.placement.critic_num_gpus_per_node: 4
      trainer.placement.ref_num_gpus_per_node: 4
      generator.inference_engine.tensor_parallel_size: 4
    lacks: "*.off_policy_correction.*"
    last_with: "*.use_abs_kl *.use_kl_estimator_k3 trainer.strategy=deepspeed"
  train-0.4:
    lacks: entry_point=skyrl.train.* entry_point=examples.train[._]*
    last_with: entry_point=skyrl_train.*
  "0.1": {lacks: "*.loss_reduction=token_mean_legacy *.loss_reduction=prompt_mean *.remove_microbatch_padding"}
  "0.2": {lacks: "*.loss_reduction=prompt_mean *.remove_microbatch_padding"}
  "0.3":
    defaults: {trainer.algorithm.cispo.cispo_eps_clip_low: 0, trainer.algorithm.cispo.cispo_eps_clip_high: 5}
  "0.4":
    defaults:
      trainer.algorithm.policy_loss_type: regular
      trainer.algorithm.loss_reduction: token_mean
      trainer.algorithm.grpo_norm_by_std: true

configs: {ppo_base_config: {}, train: {}, eval: {}, policy: {}, ref: {}, default: {}}

groups:
- translated:
    entry_point:
      to: ALGO.max_staleness ALGO.env.skyrl_gym.classes
      rule: entry_point
      note: main_base, main_generate, or a known example
    data.train_data: {to: data.dataset_name, when: &trains {ALGO: [grpo, ppo, distill]}}
    data.val_data: {to: data.val_dataset_name eval.dataset_name, none: [[]], rule: val_data}
    data.drop_last: {to: data.drop_last, default: true}
    environment.env_class: {to: ALGO.env.name ALGO.env.skyrl_gym.id, default: gsm8k, rule: environment}
    environment.skyrl_gym.max_env_workers: {to: ALGO.env.max_threads, none: [0]}
    environment.skyrl_gym.*: {to: ALGO.env.skyrl_gym.configs.*, when: {ALGO: [grpo, ppo, eval]}}
  without_effect:
    rows are read and tokenised before the first step: data.(num_workers|prefetch_factor|pin_memory|dataloader.*)
    it concerns Hydra, Ray or how data moves between processes: hydra.*
    it tunes DeepSpeed, and FSDP2 is used here: deepspeed_config.*
  unsupported:
    it is no file here, and none of SkyRL's own configs: defaults.*

- under: trainer
  translated:
    strategy:
      {to: policy.megatron_cfg.enabled, values: {fsdp: false, fsdp2: false, deepspeed: false, megatron: true}}
    policy.model.path: {to: policy.model_name, default: Qwen/Qwen2.5-1.5B-Instruct}
    critic.model.path: ppo.critic.model_name
    ref.model.path:
      {to: distill.teacher.model_name, rule: reference_model, note: "it must be the policy's, except in distillation"}
    policy.optimizer_config.lr: {to: ALGO.learning_rate, default: 1.0e-6}
    critic.optimizer_config.lr: {to: ppo.value_learning_rate, default: 5.0e-6}
    epochs: {to: ALGO.max_num_epochs, default: 1}
    train_batch_size: {to: ALGO.num_prompts_per_step, default: 1024, note: prompts}
    policy_mini_batch_size:
      {to: ALGO.global_batch_size ALGO.shuffle_updates, default: 256, rule: samples, note: "prompts, times n_samples_per_prompt"}
    critic_mini_batch_size:
      {to: ppo.critic.global_batch_size, default: 256, rule: samples, note: "prompts, times n_samples_per_prompt"}
    update_epochs_per_batch: {to: ALGO.num_epochs_per_step ppo.critic.num_epochs_per_step, default: 1, rule: both}
    gradient_checkpointing:
      {to: policy.gradient_checkpointing ppo.critic.gradient_checkpointing, default: true, rule: both}
    max_prompt_length: {to: data.max_prompt_length policy.max_seq_len, default: 512, rule: lengths}
    sequence_parallel_backend:
      to: policy.dtensor_cfg.context_parallel_method policy.megatron_cfg.context_parallel_method
      values: {ulysses: {}, ring: {policy.dtensor_cfg.context_parallel_method: ring, policy.megatron_cfg.context_parallel_method: ring}}
    update_ref_every_epoch: {to: ALGO.reference.refresh, values: {true: epoch, false: {}}}
    bf16: {to: policy.precision, values: {true: bf16, false: fp32}}
    rope_scaling.*: policy.hf_config_overrides.rope_scaling.*
    rope_theta: {to: policy.hf_config_overrides.rope_theta}
    eval_before_train: ALGO.val_at_start
    resume_mode: {to: checkpoint.resume, values: {null: never, latest: auto, from_path: auto}}
    resume_path: {to: checkpoint.load_path, when: {.resume_mode: [from_path]}, note: it must be a checkpoint of this library}
    dump_data_batch: {to: profile.batches, note: for the steps in profile.steps}
    num_logger_eval_samples: {to: logger.num_samples, none: [-1]}
    placement.policy_num_nodes: {to: cluster.num_nodes, when: *trains}
    placement.policy_num_gpus_per_node: {to: cluster.gpus_per_node, default: 1, when: *trains}
    placement.colocate_all: {to: generation.cluster, default: true, rule: own_devices}
    placement.colocate_policy_ref: {part: ALGO.reference.cluster, default: true}
    placement.critic_num_nodes: {to: ppo.critic.cluster.num_nodes, when: "!.placement.colocate_all"}
    placement.critic_num_gpus_per_node: {to: ppo.critic.cluster.gpus_per_node, default: 1, when: "!.placement.colocate_all"}
    placement.ref_num_nodes:
      {to: ALGO.reference.cluster.num_nodes, when: ["!.placement.colocate_all", "!.placement.colocate_policy_ref"]}
    placement.ref_num_gpus_per_node:
      to: ALGO.reference.cluster.gpus_per_node
      default: 1
      when: ["!.placement.colocate_all", "!.placement.colocate_policy_ref"]
    ref.model_config_kwargs.*: {to: policy.hf_config_overrides, rule: as_the_policy, note: it must be the policy's}
    fully_async.enabled: {part: ALGO.max_staleness}
    fully_async.max_staleness_steps: {to: ALGO.max_staleness, default: 4, rule: staleness}
  without_effect:
    a pass without gradients uses the training budget: micro_forward_batch_size_per_gpu
    the reference has the policy's layout and config: >-
      ref.(sequence_parallel_size|fsdp_config.*|megatron_config.*|deepspeed_config*|model_config_kwargs)
      ref.(language_model_only|model.lora.*|model.fake_int4_qat.*)
    rewards come from the environment, so no reward model is placed: placement.reward_num_(nodes|gpus_per_node)
    validation takes its rows at once: eval_batch_size
    logs, rollouts and validation's responses are always written to the run folder: >-
      dump_eval_results log_path print_example_interval log_example_interval num_logger_train_samples
      grafana_annotations.*
    it tunes kernels, memory or messages: >-
      flash_attn disable_fast_tokenizer gradient_checkpointing_use_reentrant use_expandable_segments
      recompute_old_logprobs_per_minibatch fully_async.clear_kv_cache_on_weight_sync
    recovery.hang_seconds limits each call: step_timeout_s weight_sync_timeout_s
    the engines sample as far ahead as the staleness allows: fully_async.num_parallel_generation_workers
    it belongs to an unsupported feature: fully_async.simulate_*
    it belongs to a replaced feature: mtp.*
  replaced:
    "the policy samples every token itself; the draft heads, from which it does not learn, stay as loaded": mtp.enabled
  unsupported:
    it does not train: fully_async.simulate_training
    set dynamic_sampling: fully_async.sample_full_batch

- {include: "../shared.yaml:skyrl_run", under: trainer}
- {include: "../shared.yaml:skyrl_model", under: {trainer.policy: policy, trainer.critic: critic}}
- {include: "../shared.yaml:fsdp", under: {trainer.policy.fsdp_config: policy, trainer.critic.fsdp_config: critic}}
- {include: "../shared.yaml:megatron_sizes", under: trainer.policy.megatron_config}
- {include: "../shared.yaml:megatron_optimizer", under: trainer.policy.megatron_config.optimizer_config_kwargs}
- {include: "../shared.yaml:transformer_config", under: trainer.policy.megatron_config.transformer_config_kwargs}

- under: trainer.algorithm
  translated:
    advantage_estimator:
      to: ALGO.advantage.name
      default: grpo
      rule: estimator
      values: {grpo: grpo, gae: gae, rloo: rloo, reinforce++: reinforce++, maxrl: maxrl}
      when: {ALGO: [grpo, ppo]}
      note: gae is run by `nemo-rl ppo`
    grpo_norm_by_std: {to: ALGO.advantage.normalize, default: false, when: {.advantage_estimator: [grpo]}}
    advantage_batch_normalize: {to: ALGO.advantage.whiten, default: false, values: {true: true, false: {}}}
    gamma: {to: ALGO.advantage.gamma, default: 1.0, when: {.advantage_estimator: [gae, reinforce++]}}
    lambd: {to: ALGO.advantage.lam, default: 1.0, when: {.advantage_estimator: [gae]}}
    value_clip: {to: ppo.value_clip_ratio, default: 0.2}
    policy_loss_type:
      to: ALGO.loss.name
      default: dppo
      values:
        {regular: ppo_clip, dual_clip: dual_clip, gspo: gspo, cispo: cispo, sapo: sapo, clip_cov: clip_cov,
         kl_cov: kl_cov, reinforce: policy_gradient, importance_sampling: unclipped,
         dppo: {ALGO.loss.name: dppo, ALGO.loss.anchor: sampler},
         rollout_is: {ALGO.loss.name: masked_ratio, ALGO.loss.anchor: sampler}}
    loss_reduction: {to: ALGO.loss.aggregation, default: prompt_mean, rule: aggregation, note: over the whole update}
    max_seq_len: {part: ALGO.loss.normalizer}
    eps_clip: {to: ALGO.clip_ratio, when: {.policy_loss_type: [regular, dual_clip, gspo, clip_cov]}}
    eps_clip_low:
      to: ALGO.loss.clip_low ALGO.loss.min_ratio
      default: 0.2
      rule: lower_clip
      when: &bounds {.policy_loss_type: [regular, dual_clip, gspo, clip_cov, rollout_is]}
    eps_clip_high: {to: ALGO.loss.clip_high ALGO.loss.max_ratio, default: 0.2, rule: upper_clip, when: *bounds}
    clip_ratio_c: {to: ALGO.loss.dual_clip_ratio, default: 3.0, when: {.policy_loss_type: [dual_clip]}}
    sapo.tau_pos: {to: ALGO.loss.tau_pos, when: {.policy_loss_type: [sapo]}}
    sapo.tau_neg: {to: ALGO.loss.tau_neg, when: {.policy_loss_type: [sapo]}}
    cispo.cispo_eps_clip_low:
      {to: ALGO.loss.min_ratio, default: 1, rule: below_one, when: {.policy_loss_type: [cispo]}, note: 1 less this}
    cispo.cispo_eps_clip_high:
      {to: ALGO.loss.max_ratio, default: 4, rule: above_one, when: {.policy_loss_type: [cispo]}, note: 1 plus this}
    cispo.cispo_anchor: {to: ALGO.loss.anchor, values: {old: old, rollout: sampler}, when: {.policy_loss_type: [cispo]}}
    clip_cov.clip_ratio: {to: ALGO.loss.cov_fraction, when: {.policy_loss_type: [clip_cov]}}
    clip_cov.clip_cov_lb: {to: ALGO.loss.cov_min, when: {.policy_loss_type: [clip_cov]}}
    clip_cov.clip_cov_ub: {to: ALGO.loss.cov_max, when: {.policy_loss_type: [clip_cov]}}
    kl_cov.kl_cov_frac: {to: ALGO.loss.cov_fraction, default: 0.2, when: {.policy_loss_type: [kl_cov]}}
    kl_cov.ppo_kl_coef: {to: ALGO.loss.cov_kl_coeff, default: 1.0, when: {.policy_loss_type: [kl_cov]}}
    dppo.dppo_type: {to: ALGO.loss.divergence, values: {binary_tv: tv, binary_kl: kl}, when: {.policy_loss_type: [dppo]}}
    dppo.delta_low: {to: ALGO.loss.clip_low, when: {.policy_loss_type: [dppo]}}
    dppo.delta_high: {to: ALGO.loss.clip_high, when: {.policy_loss_type: [dppo]}}
    use_kl_loss: {part: ALGO.kl_coeff, default: true}
    use_kl_in_reward: {part: ALGO.kl_reward.coeff, default: false}
    kl_loss_coef: {to: ALGO.kl_coeff ALGO.kl_reward.coeff, default: 0.001, rule: kl, note: averaged within each response}
    kl_estimator_type: {part: ALGO.kl_estimator ALGO.kl_reward.estimator, default: k3}
    (use_abs_kl|use_kl_estimator_k3): {part: ALGO.kl_estimator ALGO.kl_reward.estimator}
    kl_ctrl.type: {to: ALGO.kl_reward.target, default: fixed, values: {fixed: {}, adaptive: {}}, when: .use_kl_in_reward}
    kl_ctrl.kl_target: {to: ALGO.kl_reward.target, default: 0.1, when: [.use_kl_in_reward, .kl_ctrl.type: [adaptive]]}
    kl_ctrl.horizon: {to: ALGO.kl_reward.horizon, when: [.use_kl_in_reward, .kl_ctrl.type: [adaptive]]}
    use_entropy_loss: {part: ALGO.entropy_coeff, default: false}
    entropy_loss_coef: {to: ALGO.entropy_coeff, default: 0.01, rule: entropy, when: .use_entropy_loss}
    dynamic_sampling.type: {to: ALGO.dynamic_sampling.mode, values: {filter: filter, replace: replace}}
    dynamic_sampling.max_sample_batches: {to: ALGO.dynamic_sampling.max_rounds, rule: rounds, when: .dynamic_sampling.type}
    dynamic_sampling.min_replace_ratio: {to: ALGO.dynamic_sampling.min_replace_ratio, when: {.dynamic_sampling.type: [replace]}}
    zero_variance_filter: ALGO.shaping.mask_equal_groups
    overlong_buffer_len: {to: ALGO.shaping.overlong_buffer, default: 512, rule: overlong}
    overlong_buffer_penalty_factor: {part: ALGO.shaping.overlong_penalty, default: 1.0}
    temperature: {to: generation.temperature, rule: same_temperature, note: it must be the sampler's}
  without_effect:
    it names a tensor in a checkpoint: value_head_prefix
  unsupported:
    the trainer's distribution is over the whole vocabulary: enable_sample_support_replay enable_score_centering
    only equal rewards count as equal: zero_variance_filter_tol=1.0e-6

- under: trainer.algorithm
  when: {.policy_loss_type: [regular, dual_clip, gspo, sapo, cispo, dppo, rollout_is, reinforce]}  # the others ignore these
  translated:
    off_policy_correction.tis_ratio_type: {to: ALGO.importance_sampling.level, values: {token: token, sequence: sequence}, when: "!.use_tis"}
    off_policy_correction.token_tis_ratio_clip_high:
      {to: ALGO.importance_sampling.max, default: 2.0, when: ["!.use_tis", .off_policy_correction.tis_ratio_type: [token]]}
    off_policy_correction.sequence_tis_ratio_clip_high:
      {to: ALGO.importance_sampling.max, default: 5.0, when: ["!.use_tis", .off_policy_correction.tis_ratio_type: [sequence]]}
    use_tis: {to: ALGO.importance_sampling.level, values: {true: token, false: {}}}
    tis_imp_ratio_cap: {to: ALGO.importance_sampling.max, default: -1, rule: cap, when: .use_tis}
    off_policy_correction.sequence_mask_metric: {to: ALGO.rejection.geometric_ratio ALGO.rejection.sequence_ratio, rule: sequence_mask}
    off_policy_correction.geo_mask_low: {part: ALGO.rejection.geometric_ratio, default: 0.99}
    off_policy_correction.geo_mask_high: {part: ALGO.rejection.geometric_ratio, default: 1.01}
    off_policy_correction.product_mask_low: {part: ALGO.rejection.sequence_ratio, default: 0.5}
    off_policy_correction.product_mask_high: {part: ALGO.rejection.sequence_ratio, default: 2.0}
    off_policy_correction.outlier_token_is_threshold_(low|high): {to: ALGO.rejection.every_token_ratio, rule: outlier_mask}
    off_policy_correction.token_mask_is_threshold_(low|high): {to: ALGO.rejection.token_ratio, rule: token_mask}

- under: generator
  translated:
    n_samples_per_prompt: {to: ALGO.num_generations_per_prompt, default: 5}
    eval_n_samples_per_prompt: ALGO.val_generation.num_generations_per_prompt
    max_turns: {to: ALGO.env.max_turns, default: 1}
    max_input_length: {part: ALGO.env.max_input_length}
    use_conversation_multi_turn: {to: ALGO.env.turn_format, default: true, rule: turn_format}
    step_wise_trajectories: ALGO.env.sample_per_turn
    append_eos_token_after_stop_str_in_multi_turn: ALGO.env.close_stopped_turns
    zero_reward_on_non_stop: {to: ALGO.shaping.zero_truncated, default: false}
    apply_overlong_filtering: {to: ALGO.shaping.mask_truncated, default: false}
    chat_template.source: {part: policy.chat_template, default: name}
    chat_template.name_or_path: {to: policy.chat_template, rule: chat_template}
    chat_template_kwargs.*: policy.chat_template_kwargs.*
    sampling_params.max_generate_length: {to: generation.max_new_tokens, default: 1024}
    sampling_params.temperature: {to: generation.temperature, default: 1.0, when: *trains}
    sampling_params.top_p: {to: generation.top_p, default: 1.0, when: *trains}
    sampling_params.top_k: {to: generation.top_k, default: -1, none: [-1, 0], when: *trains}
    sampling_params.min_p: {to: generation.min_p, default: 0.0}
    sampling_params.repetition_penalty:
      {to: generation.repetition_penalty, default: 1.0, rule: repetition_penalty, note: only skyrl-train reads it}
    sampling_params.additional_kwargs.repetition_penalty: generation.repetition_penalty
    sampling_params(|.additional_kwargs).frequency_penalty: generation.frequency_penalty
    sampling_params(|.additional_kwargs).presence_penalty: generation.presence_penalty
    sampling_params(|.additional_kwargs).(min_new_tokens|min_tokens): generation.min_new_tokens
    sampling_params(|.additional_kwargs).stop_token_ids: generation.stop_token_ids
    sampling_params(|.additional_kwargs).ignore_eos: generation.ignore_eos
    sampling_params.stop: generation.stop_strings
    eval_sampling_params.max_generate_length:
      {to: ALGO.val_generation.max_new_tokens, default: null, always: true, rule: val_length}
    eval_sampling_params.temperature:
      to: ALGO.val_generation.temperature
      default: null
      always: true
      rule: val_temperature
      note: "except in skyrl-train, any key of eval_sampling_params makes its default 1, and the length's 1024"
    eval_sampling_params.top_p: ALGO.val_generation.top_p
    eval_sampling_params.top_k: {to: ALGO.val_generation.top_k, none: [-1, 0]}
    eval_sampling_params.(stop|min_p|repetition_penalty|additional_kwargs.*):
      {to: ALGO.val_generation, rule: as_in_training, note: it must be training's}
  without_effect:
    requests are always served as they come: batched
    the sampler's log-probs are always kept: (sampling_params|eval_sampling_params).logprobs
    the engines sample from the policy: model_name
    nothing cached outlives the weights: use_cache_salt
    turns that share a prefix compute it once: merge_stepwise_output
    the model's family decides it: vision_language_generator

- {include: "../shared.yaml:engine", under: generator.inference_engine(|.engine_init_kwargs)}
- under: generator.inference_engine
  translated:
    backend: {to: generation.backend, default: vllm, values: {vllm: auto, sglang: sglang}, note: auto is vLLM on GPUs}
    model_dtype: {to: ENGINE.dtype, values: {bfloat16: auto, float16: float16, float32: float32}}
    tensor_parallel_size: {to: ENGINE.tensor_parallel_size, default: 1}
    pipeline_parallel_size: {to: ENGINE.pipeline_parallel_size, default: 1}
    expert_parallel_size: {to: ENGINE.expert_parallel_size, rule: experts}
    (num_engines|data_parallel_size): {part: generation.cluster, default: 1, note: as many replicas as the GPUs allow}
    run_engines_locally: {part: generation.urls, default: true}
    external_server_urls: {to: generation.urls generation.backend, rule: urls, when: "!.run_engines_locally"}
    weight_transfer_threshold_cuda_ipc_GB: {to: generation.sync_bucket_mib, rule: mebibytes}
    enable_http_endpoint: generation.endpoint.enabled
    http_endpoint_host: {to: generation.endpoint.host, when: .enable_http_endpoint}
    http_endpoint_port: {to: generation.endpoint.port, when: .enable_http_endpoint}
    external_proxy_url: {to: generation.urls, rule: proxy, when: "!.run_engines_locally", note: requests go to the servers directly}
    engine_init_kwargs.chat_template: {to: policy.chat_template, rule: served_template}
    engine_init_kwargs.*: ENGINE.engine_kwargs.*
  without_effect:
    weights go by CUDA IPC or NCCL on GPUs, and by gloo on CPUs: >-
      weight_sync_backend override_existing_update_group delta_weight_sync* offload_kv_for_weight_sync
    it tunes kernels, memory or messages: >-
      vllm_v1_disable_multiproc use_expandable_segments enable_ray_prometheus_stats router_init_kwargs*
      engine_init_kwargs.(mm_attention_backend|enable_log_requests|disable_custom_all_reduce)
    it belongs to a replaced feature: >-
      fp8_weight_sync_exclude_modules num_prefill (prefill|decode)_init_kwargs* engine_init_kwargs.kv_transfer_config*
    the engine returns whatever the trainer replays: enable_return_(routed_experts|sample_support_set)
  replaced:
    the engine computes in the trainer's precision: >-
      fp8_weight_sync_mode serialized_weight_sync_mode engine_init_kwargs.quantization engine_init_kwargs.kv_cache_dtype=auto
    the policy samples every token itself: (|engine_init_kwargs.)speculative_config*
    each engine both reads prompts and samples: enable_pd
