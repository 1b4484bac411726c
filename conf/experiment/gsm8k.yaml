# @package _global_
# GSM8K on one GPU of 24 GB or more. A starting point: it has not run on a GPU.
defaults:
  - override /task: gsm8k
  - override /model: qwen2_5_1_5b
  - override /lora: r32
  - override /inference_model.backend: vllm
  - _self_
task:
  prompt_template: "{prompt}\nThink step by step, and end with \"The answer is\" and the number."
  max_prompt_tokens: 512
train: {steps: 200, prompts_per_step: 32, group_size: 8}
optimizer: {lr: 2e-5, warmup_steps: 10}
inference_model: {max_tokens: 512}
eval: {every: 20, max_prompts: null, temperature: 0}
