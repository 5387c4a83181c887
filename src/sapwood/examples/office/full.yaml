# At full size, on a GPU, with a model that can call tools. Give it workbooks and tasks of your own, in the form of
# train.jsonl. It has not been run.
version: 1
model: {name: Qwen/Qwen3-4B-Instruct-2507, lora: {rank: 32, alpha: 64}}
algorithm: {name: grpo, lr: 1e-5, group_size: 8}
env: {name: world, source: "office.py:Office"}
tasks: {train: train.jsonl, eval: eval.jsonl}
sampling: {max_tokens: 1024}
rollout: {max_turns: 30, timeout: 1800}
train: {steps: 200, tasks_per_step: 16}
