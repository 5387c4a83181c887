# The bandit is told only whether its guess was right. algorithm=neural_ts works as well.
# iris.csv is R. A. Fisher's iris data (1936), as scikit-learn ships it.
algorithm: neural_ucb
data: {name: iris.csv, label: species}
train: {env_steps: 3000}
