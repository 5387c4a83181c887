"""Classic deep RL: small networks that learn in Gymnasium and PettingZoo environments."""
