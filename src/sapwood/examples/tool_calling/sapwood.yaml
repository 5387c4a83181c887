# A model that has never called a tool learns to: from demonstrations, then preferences, then rewards.
version: 1
seed: 0
model: {name: HuggingFaceTB/SmolLM2-135M-Instruct, lora: {rank: 16, alpha: 32}}
tasks: {eval: eval.jsonl}
agent: agent.py:solve
reward: agent.py:score
sampling: {max_tokens: 48, temperature: 1.0}
stages:
  - algorithm: {name: sft, lr: 1e-3}
    tasks: {train: demonstrations.jsonl}
    train: {epochs: 1, tasks_per_step: 4}
  - algorithm: {name: dpo, lr: 2e-4, beta: 0.1, nll: 1.0}
    tasks: {train: preferences.jsonl}
    train: {epochs: 1, tasks_per_step: 5}
  - algorithm: {name: grpo, lr: 1e-4, group_size: 6}
    tasks: {train: train.jsonl}
    train: {epochs: 1, tasks_per_step: 6}
