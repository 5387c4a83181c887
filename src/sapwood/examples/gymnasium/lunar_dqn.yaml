# Needs Sapwood's box2d extra.
algorithm: dqn
env: {name: LunarLander-v3, count: 4}
train: {env_steps: 200000}
