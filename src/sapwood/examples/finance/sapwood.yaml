# Questions about invented companies' accounts, with a SQL tool and a calculator. Demonstrations come first,
# since this model has never called a tool. With one that has, keep only the second stage.
version: 1
seed: 0
model: {name: HuggingFaceTB/SmolLM2-135M-Instruct, lora: {rank: 16, alpha: 32}}
agent: {tools: ["tools.py:sql", "sapwood:calculate"]}
reward: math
tasks: {eval: eval.jsonl}
sampling: {max_tokens: 64}
rollout: {max_turns: 4}
stages:
  - algorithm: {name: sft, lr: 1e-3}
    tasks: {train: demonstrations.jsonl}
    train: {epochs: 1, tasks_per_step: 2}
  - algorithm: {name: grpo, lr: 1e-4, group_size: 4}
    tasks: {train: train.jsonl}
    train: {steps: 4, tasks_per_step: 4}
