# PPO balances a pole. The other manifests here are trained by name: sapwood train lunar_dqn.yaml
algorithm: ppo
env: CartPole-v1
train: {env_steps: 60000}
