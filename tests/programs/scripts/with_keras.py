import keras
import numpy as np
import record
from keras import layers

keras.utils.set_random_seed(0)
images, labels = np.random.rand(48, 8, 8, 1).astype("float32"), np.random.randint(3, size=48)
model = keras.Sequential(
    [
        keras.Input((8, 8, 1)),
        layers.Conv2D(4, 3, activation="relu"),
        layers.BatchNormalization(),
        layers.MaxPooling2D(),
        layers.Reshape((9, 4)),
        layers.LSTM(8),
        layers.Dropout(0.2),
        layers.Dense(3, activation="softmax"),
    ]
)
model.compile("adam", "sparse_categorical_crossentropy", metrics=["accuracy"])
steps = keras.callbacks.LambdaCallback(on_train_batch_begin=lambda batch, logs: record.step(model))
history = model.fit(images, labels, batch_size=8, callbacks=[steps]).history
model.save("model.keras")
loaded = keras.saving.load_model("model.keras")
record.results(
    history=history, scores=loaded.evaluate(images, labels), predictions=loaded.predict(images)
)
