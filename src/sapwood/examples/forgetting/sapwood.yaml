# Teaches a model to label support tickets, which makes it forget how to chat. drift.replay=4 prevents that.
version: 1
seed: 0
model: HuggingFaceTB/SmolLM2-135M-Instruct
algorithm: {name: sft, lr: 1e-3}
tasks:
  train: train.jsonl
  eval: {tickets: eval.jsonl, chat: chat.jsonl}
reward: reward.py:mentions
sampling: {max_tokens: 24}
train: {steps: 24, tasks_per_step: 8}
eval: {temperature: 0}
rollout: {mode: inline}
