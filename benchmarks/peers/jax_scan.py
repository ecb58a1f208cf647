"""JAX: many steps in one call, as a lax.scan over the indices of batches held on the device."""

import jax
import jax.numpy as jnp
import jax_jit
import numpy as np
from jax import lax

STEPS_PER_CALL = 32


def train_steps(layers, dfxp, params, counters, scale, lr, momentum, data, indices):
    def step(state, index):
        batch = jax.tree.map(lambda array: array[index], data)
        return jax_jit.train_step(layers, dfxp, *state, scale, lr, momentum, *batch), None

    return lax.scan(step, (params, counters), indices)[0]


class Peer(jax_jit.Peer):
    function = staticmethod(train_steps)

    def __init__(self, workload, dfxp):
        super().__init__(workload, dfxp)
        self.batches, self.data, self.pending = [], None, []

    def prepare(self, *batch):
        self.batches.append(batch)
        self.data = jax.tree.map(lambda *arrays: jnp.asarray(np.stack(arrays)), *self.batches)
        return (len(self.batches) - 1,)

    def step(self, index):
        self.pending.append(index)
        if len(self.pending) == STEPS_PER_CALL:
            self.flush()

    def flush(self):
        """Each new number of pending steps compiles again."""
        if self.pending:
            super().step(self.data, np.uint32(self.pending))
            self.pending = []

    def wait(self):
        self.flush()
        super().wait()
