# At full size, on a GPU, with a larger model as the customer. Grow longer tasks first, as in
#   sapwood synthesize full.yaml --out grown.jsonl --count 2000 --calls 4 --writer MODEL --writer-url URL
# and name them as tasks.train. It has not been run.
version: 1
model: {name: Qwen/Qwen3-4B-Instruct-2507, lora: {rank: 32, alpha: 64}}
algorithm: {name: grpo, lr: 1e-5, group_size: 8}
env:
  name: world
  source: shop.py:Shop
  user: {model: Qwen/Qwen3-32B, base_url: "http://127.0.0.1:8000/v1", turns: 8}
tasks: {train: train.jsonl, eval: conversations.jsonl}  # these need a question, a look-up or a refusal
sampling: {max_tokens: 1024}
rollout: {max_turns: 30, timeout: 1800}
train: {steps: 200, tasks_per_step: 16}
