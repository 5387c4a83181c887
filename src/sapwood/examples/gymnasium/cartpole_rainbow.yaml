# Returns are known to lie between 0 and 100, so the atoms can all go there.
algorithm: {name: rainbow, normalize_rewards: false, lowest_value: 0, highest_value: 100}
env: {name: CartPole-v1, count: 8}
train: {env_steps: 100000}
