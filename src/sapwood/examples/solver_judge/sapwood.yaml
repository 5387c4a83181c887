# A solver and a judge learn side by side, each on its own adapter. Takes minutes on a laptop's CPU.
version: 1
seed: 0
model: {name: HuggingFaceTB/SmolLM2-135M-Instruct, lora: {rank: 16, alpha: 32}}
algorithm: {name: grpo, lr: 3e-4, group_size: 8}
tasks: {train: train.jsonl, eval: eval.jsonl}
agent: agent.py:solve
reward: agent.py:score
roles:
  solver: {adapter: own}
  judge: {adapter: own}  # or {frozen: true}
sampling: {max_tokens: 16, temperature: 1.0}
train: {steps: 16, tasks_per_step: 6, checkpoint_every: 8}
