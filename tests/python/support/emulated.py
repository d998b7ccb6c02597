"""Runs kernels that were built for another CPU, through tests/cpp/kernel_server.cpp."""

import subprocess

import numpy as np
from nonlin._core import Pass


class EmulatedCpu(subprocess.Popen):
    def __init__(self, command):
        super().__init__(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE)

    def derivative(self, activation, order, params, *, x=None, y=None):
        """As arrays.derivative()."""
        saved = y if x is None else x
        which = Pass(order if y is None else order + 2)
        recipe = activation._declaration.recipe("test", saved.dtype, params)
        struct, values, which_run = recipe.route(which)
        ones = np.ones_like(saved)
        inputs = [saved, ones, ones][: order + 1] if which_run is which else [ones]
        values = np.array([*values, 0, 0, 0][:3], np.float64)
        self.stdin.write(f"{struct} {which_run.value} {saved.dtype.name} {saved.size}\n".encode())
        self.stdin.write(b"".join(array.tobytes() for array in (values, *inputs)))
        self.stdin.flush()
        return np.frombuffer(self.stdout.read(saved.nbytes), saved.dtype)
