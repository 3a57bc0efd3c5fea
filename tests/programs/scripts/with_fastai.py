import numpy as np
import pandas as pd
import record
from fastai.tabular.all import (
    Callback,
    Categorify,
    Normalize,
    TabularDataLoaders,
    accuracy,
    set_seed,
    tabular_learner,
)


class Steps(Callback):
    def before_batch(self):
        if self.training:
            record.step(self.learn.model)


set_seed(0)
table = pd.DataFrame({"size": np.random.randn(120), "colour": np.random.choice(list("rgb"), 120)})
table["label"] = np.where(table["size"] > 0, "large", "small")
loaders = TabularDataLoaders.from_df(
    table,
    procs=[Categorify, Normalize],
    cat_names=["colour"],
    cont_names=["size"],
    y_names="label",
    bs=16,
)
learner = tabular_learner(loaders, metrics=accuracy)
learner.fit_one_cycle(1, cbs=Steps())
history = [learner.recorder.losses, list(learner.recorder.values[0])]
learner.save("model")
learner.load("model")
record.results(history=history, predictions=learner.get_preds())
