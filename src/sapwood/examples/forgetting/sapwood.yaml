# Teaches a model to label support tickets, at a rate that makes it forget how to chat. docs/forgetting.md mends it.
version: 1
seed: 0
model: HuggingFaceTB/SmolLM2-135M-Instruct
algorithm: {name: sft, lr: 1e-3}
tasks: {train: train.jsonl, eval: eval.jsonl}
reward: reward.py:mentions
sampling: {max_tokens: 24}
train: {steps: 24, tasks_per_step: 8}
eval: {temperature: 0}
rollout: {mode: inline}
