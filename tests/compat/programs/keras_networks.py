"""Fits three networks with Keras 2.3.1, and prints the accuracy of each on examples that it has not seen."""

import json

import numpy as np
from keras import layers, models, optimizers


def accuracy(stack, x, y, epochs):
    model = models.Sequential([*stack, layers.Dense(2, activation="softmax")])
    model.compile(optimizers.Adam(0.01), "sparse_categorical_crossentropy", ["accuracy"])
    model.fit(x[128:], y[128:], batch_size=32, epochs=epochs, verbose=0)
    return float(model.evaluate(x[:128], y[:128], verbose=0)[1])


np.random.seed(0)
labels = np.random.randint(2, size=640)
points = np.random.randn(640, 10) + labels[:, None] * 1.5
images = np.random.randn(640, 8, 8, 1) * 0.5
images[labels == 1, ::2] += 1
words = np.random.randint(2, 20, size=(640, 6))
words[:, 2] = labels

dense = [layers.Dense(16, activation="relu", input_shape=(10,)), layers.Dropout(0.2)]
convolutional = [
    layers.Conv2D(4, 3, padding="same", input_shape=(8, 8, 1)),
    layers.BatchNormalization(momentum=0.8),
    layers.Activation("relu"),
    layers.MaxPooling2D(),
    layers.Flatten(),
]
recurrent = [layers.Embedding(20, 8, input_length=6), layers.LSTM(12)]
found = {
    "dense": accuracy(dense, points, labels, 4),
    "convolutional": accuracy(convolutional, images, labels, 4),
    "recurrent": accuracy(recurrent, words, labels, 8),
}
print(json.dumps(found))
