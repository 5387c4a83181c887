# Thirty-two members of a classic population, in eight processes on CPU nodes. It has not been run at this size.
version: 1
algorithm: {name: ppo}
env: Acrobot-v1
population: {size: 32}
train: {env_steps: 8000000}
cluster:
  learners: 8
  learner: {cpus: 2}
