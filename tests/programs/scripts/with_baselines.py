import numpy as np
import record
from stable_baselines3 import PPO


def on_step(*_):
    record.step(model.policy)
    return True


model = PPO("MlpPolicy", "CartPole-v1", n_steps=64, seed=0)
record.step(model.policy)
model.learn(128, callback=on_step)
model.save("agent")
loaded = PPO.load("agent")
actions, _ = loaded.predict(np.linspace(-1, 1, 32).reshape(8, 4), deterministic=True)
record.results(actions=actions, weights=loaded.policy.state_dict())
