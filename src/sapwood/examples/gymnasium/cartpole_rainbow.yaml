algorithm: rainbow
env: {name: CartPole-v1, count: 4}
train: {env_steps: 50000}
