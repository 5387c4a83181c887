# A smolagents agent learns to multiply with a tool.
version: 1
seed: 0
model: {name: HuggingFaceTB/SmolLM2-135M-Instruct, lora: {rank: 16, alpha: 32}}
algorithm: {name: grpo, lr: 3e-4, group_size: 8}
tasks: {train: train.jsonl, eval: eval.jsonl}
agent: agent.py:solve
reward: agent.py:score
sampling: {max_tokens: 48, temperature: 0.8}
rollout: {failure_reward: 0}
train: {steps: 10, tasks_per_step: 4}
