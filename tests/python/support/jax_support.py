"""What the tests of JAX's transforms share."""

import jax


def quick_jit(function):
    """XLA rewrites the graph as usual, and spends less on the machine code of its own kernels."""
    options = {"xla_backend_optimization_level": 0, "xla_cpu_use_fusion_emitters": False}
    return jax.jit(function, compiler_options=options)
