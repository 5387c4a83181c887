# A customer-service agent, graded by the orders that it leaves. `sapwood synthesize` grew the tasks from shop.py,
# and a model wrote their requests. Demonstrations come first, since this model has never called a tool.
version: 1
seed: 0
model: {name: HuggingFaceTB/SmolLM2-135M-Instruct, lora: {rank: 16, alpha: 32}}
env: {name: world, source: "shop.py:Shop", user: {turns: 1, max_tokens: 12}}
tasks: {eval: eval.jsonl}
sampling: {max_tokens: 56}
rollout: {max_turns: 5, timeout: 900}
stages:
  - algorithm: {name: sft, lr: 1e-3}
    tasks: {train: demonstrations.jsonl}
    train: {epochs: 1, tasks_per_step: 3}
  - algorithm: {name: grpo, lr: 2e-4, group_size: 6}
    tasks: {train: train.jsonl}
    train: {steps: 16, tasks_per_step: 4}
