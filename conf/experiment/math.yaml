# @package _global_
# MATH on one GPU of 24 GB or more. A starting point: it has not run on a GPU.
defaults:
  - override /task: math
  - override /model: qwen2_5_1_5b
  - override /lora: r32
  - override /inference_model.backend: vllm
  - _self_
train: {steps: 200, prompts_per_step: 32, group_size: 8}
inference_model: {max_tokens: 1024}
eval: {every: 20, max_prompts: 500, temperature: 0}
optimizer: {lr: 2e-5, warmup_steps: 10}
