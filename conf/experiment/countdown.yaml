# @package _global_
# Countdown, with reasoning in think tags, on one GPU of 24 GB or more. A starting point: it has not run on a GPU.
defaults:
  - override /task: countdown
  - override /model: qwen2_5_1_5b
  - override /lora: r32
  - override /inference_model.backend: vllm
  - _self_
task:
  prompt_template: >-
    {prompt} First reason between <think> and </think>. Then give only the expression, like
    <answer>(1 + 2) * 3</answer>.
  rewards: [grpo.rewards.countdown, grpo.rewards.think_format]
  reward_weights: [1.0, 0.1]
train: {steps: 280, prompts_per_step: 32, group_size: 8}
inference_model: {max_tokens: 768}
eval: {every: 20, max_prompts: 256, samples: 4, temperature: 0.7}
optimizer: {lr: 2e-5, warmup_steps: 10}
