# mini-swe-agent mends small repositories. A model this small cannot find a bug, so it is first shown the fixes,
# until it sometimes repeats one. That tries the whole path, and teaches nothing general: full.yaml is for that.
version: 1
seed: 0
model: {name: HuggingFaceTB/SmolLM2-135M-Instruct, lora: {rank: 16, alpha: 32}}
terminal: {timeout: 20}
rollout:
  runtime: {name: http, command: [python, app.py, prompts/brief.yaml]}
  failure_reward: 0
  timeout: 600
sampling: {max_tokens: 64}
stages:
  - algorithm: {name: sft, lr: 1e-3}
    tasks: {train: demonstrations.jsonl}
    train: {epochs: 7, tasks_per_step: 1}
  - algorithm: {name: grpo, lr: 1e-4, group_size: 4}
    tasks: {train: tasks}
    train: {steps: 2, tasks_per_step: 4}
