# algorithm=td3 and algorithm=ddpg work as well.
algorithm: {name: sac, gamma: 0.98}
env: Pendulum-v1
network: {hidden: [64, 64]}
train: {env_steps: 15000}
