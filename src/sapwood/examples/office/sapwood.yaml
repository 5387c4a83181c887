# An agent edits Excel files, and is graded by the values that they hold afterwards. Demonstrations come first, since
# this model has never called a tool.
version: 1
seed: 0
model: {name: HuggingFaceTB/SmolLM2-135M-Instruct, lora: {rank: 16, alpha: 32}}
env: {name: world, source: "office.py:Office"}
tasks: {eval: eval.jsonl}
sampling: {max_tokens: 56}
rollout: {max_turns: 3, timeout: 900}
stages:
  - algorithm: {name: sft, lr: 1e-3}
    tasks: {train: demonstrations.jsonl}
    train: {epochs: 2, tasks_per_step: 2}
  - algorithm: {name: grpo, lr: 2e-4, group_size: 6}
    tasks: {train: train.jsonl}
    train: {steps: 2, tasks_per_step: 4}
