"""Matrix products of bfloat16 operands with float32 sums: twice as fast where a CPU has them.

XLA's CPU convolutions gain nothing from bfloat16, so wide ones are written as such products.
"""

import jax
import jax.numpy as jnp
from jax import Array

# In channels. Narrower convolutions are faster as they are, and the deepest are best unfolded
# whole.
WIDE, DEEP = 128, 512


def multiply(left: Array, right: Array, transposed: bool = False) -> Array:
    """`transposed` stands for `right.mT`, which XLA would multiply by in float32."""
    halves, stack = (left.astype(jnp.bfloat16), right.astype(jnp.bfloat16)), range(left.ndim - 2)
    axes = ([left.ndim - 1], [right.ndim - 2 + transposed]), (stack, stack)
    return jax.lax.dot_general(*halves, axes, "default", jnp.float32)


@jax.custom_vjp
def mixed_matmul(left: Array, right: Array) -> Array:
    """Both have the same leading axes. Left alone, the gradient's products would be float32."""
    return multiply(left, right)


def gradients(saved: tuple[Array, Array], cotangent: Array) -> tuple[Array, Array]:
    left, right = saved
    of_left, of_right = multiply(cotangent, right, transposed=True), multiply(left.mT, cotangent)
    return of_left.astype(left.dtype), of_right.astype(right.dtype)


mixed_matmul.defvjp(lambda left, right: (multiply(left, right), (left, right)), gradients)


def mixed_convolve(x: Array, kernel: Array, stride: int) -> Array:
    """As `convolve`, padded by half the kernel."""
    size, (batch, height, width, _), outputs = len(kernel), x.shape, kernel.shape[-1]
    edge, x = (size // 2, size // 2), x.astype(jnp.bfloat16)

    def product(taps: list[Array], matrix: Array) -> Array:
        joined = jnp.concatenate(taps, -1)
        return multiply(joined.reshape(-1, joined.shape[-1]), matrix).reshape(
            batch, *joined.shape[1:3], -1
        )

    if stride > 1 or x.shape[-1] >= DEEP:
        x = jnp.pad(x, [(0, 0), edge, edge, (0, 0)])
        places = [(i, j) for i in range(size) for j in range(size)]
        taps = [x[:, i : i + height : stride, j : j + width : stride] for i, j in places]
        return product(taps, kernel.reshape(-1, outputs))
    # Only columns are unfolded. Each kernel row gets outputs of its own, which are then shifted and
    # summed: a third of the copying.
    x = jnp.pad(x, [(0, 0), (0, 0), edge, (0, 0)])
    taps = [x[:, :, j : j + width] for j in range(size)]
    rows = jnp.pad(
        product(taps, kernel.transpose(1, 2, 0, 3).reshape(-1, size * outputs)),
        [(0, 0), edge, (0, 0), (0, 0)],
    )
    first, *rest = (
        rows[:, i : i + height, :, i * outputs : (i + 1) * outputs] for i in range(size)
    )
    return sum(rest, first)


def quick_gelu(x: Array) -> Array:
    """GELU within 0.0003, by a polynomial for the normal distribution's integral."""
    clipped = jnp.clip(x, -4, 4)
    squares, total = clipped * clipped, jnp.zeros_like(x)
    for factor in (
        2.1800815e-8,
        -1.5451337e-6,
        4.6818123e-5,
        -8.0215285e-4,
        8.7101664e-3,
        -6.4424459e-2,
        0.3977674,
    ):
        total = total * squares + factor
    return x * (0.5 + clipped * total)
