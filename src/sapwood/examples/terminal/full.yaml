# At full size: SWE-Gym's issues, each in its own public image, with mini-swe-agent's own prompts. It needs a GPU, and
# disk for the images. It has not been run.
version: 1
model: {name: Qwen/Qwen3-Coder-30B-A3B-Instruct, lora: {rank: 32, alpha: 64}}
algorithm: {name: grpo, lr: 1e-5, group_size: 8}
tasks: {train: {dataset: SWE-Gym/SWE-Gym, split: train}}
terminal: {sandbox: container, images: swe-gym, timeout: 120}
rollout:
  runtime: {name: http, command: [python, app.py, mini_textbased, agent.step_limit=50]}
  concurrency: 32
  max_turns: 50
  failure_reward: 0
  timeout: 3600
sampling: {max_tokens: 2048}
train: {steps: 300, tasks_per_step: 16}
