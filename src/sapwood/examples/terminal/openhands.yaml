# As sapwood.yaml, with OpenHands. Its `python` must be 3.12 or newer.
version: 1
seed: 0
model: {name: HuggingFaceTB/SmolLM2-135M-Instruct, lora: {rank: 16, alpha: 32}}
terminal: {timeout: 20}
rollout:
  runtime: {name: http, command: [python, openhands_app.py]}
  failure_reward: 0
  timeout: 600
sampling: {max_tokens: 80}
stages:
  - algorithm: {name: sft, lr: 1e-3}
    tasks: {train: openhands_demonstrations.jsonl}
    train: {epochs: 7, tasks_per_step: 1}
  - algorithm: {name: grpo, lr: 1e-4, group_size: 4}
    tasks: {train: tasks}
    train: {steps: 2, tasks_per_step: 4}
