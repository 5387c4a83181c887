# A vision-language model learns to say which colour is in which corner. Takes minutes on a laptop's CPU.
version: 1
seed: 0
model:
  name: HuggingFaceTB/SmolVLM-256M-Instruct
  lora: {rank: 16, alpha: 32}
  images: {processor: {do_image_splitting: false}}
algorithm: {name: grpo, lr: 3e-4, group_size: 8}
tasks: {train: train.jsonl, eval: eval.jsonl}
reward: reward.py:score
sampling: {max_tokens: 12}
train: {steps: 24, tasks_per_step: 8, checkpoint_every: 12}
