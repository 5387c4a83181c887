# PPO balances a pole. The other manifests here are trained by name: sapwood train lunar_dqn.yaml
algorithm: {name: ppo, entropy_bonus: 0}
env: CartPole-v1
train: {env_steps: 100000}
