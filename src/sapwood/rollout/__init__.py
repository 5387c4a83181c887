"""Running an agent and its reward, with deadlines and retries."""
