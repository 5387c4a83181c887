# One of GEM's games. It pays 1 for a win, and after four wrong guesses less, by how far off the last was.
version: 1
seed: 0
model: {name: HuggingFaceTB/SmolLM2-135M-Instruct, lora: {rank: 16, alpha: 32}}
algorithm: {name: grpo, lr: 3e-4, group_size: 8}
env:
  name: gem/game:GuessTheNumber-v0-easy
  opening: 'Reply with only your guess, as in \boxed{3}.'
tasks: {eval: 128}
sampling: {max_tokens: 8}
train: {steps: 16, tasks_per_step: 6}
