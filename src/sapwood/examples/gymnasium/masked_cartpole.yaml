# Without its velocities, the pole can only be balanced from memory. network=mlp fails.
algorithm: {name: ppo, rollout_steps: 64, epochs: 4, lr: 2e-3}
env: {name: CartPole-v1, count: 32, wrappers: [wrappers.py:positions_only]}
network: {name: lstm, hidden: [64]}
train: {env_steps: 200000}
