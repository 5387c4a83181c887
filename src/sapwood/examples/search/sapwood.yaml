# Questions about a generated gazetteer. For your own, set tasks.train, tasks.eval and env.corpus.
# Four demonstrations come first, since this model seldom hits on the tags. With a larger one, keep only the second stage.
version: 1
seed: 0
model: {name: HuggingFaceTB/SmolLM2-135M-Instruct, lora: {rank: 16, alpha: 32}}
env: {name: search, turns: 3, passages: 1}
tasks: {eval: 128}
sampling: {max_tokens: 14}
stages:
  - algorithm: {name: sft, lr: 1e-3}
    tasks: {train: demonstrations.jsonl}
    train: {steps: 8, tasks_per_step: 4}
  - algorithm: {name: grpo, lr: 2e-4, group_size: 8}
    train: {steps: 24, tasks_per_step: 6}
