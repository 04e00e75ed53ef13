"""What differs between the supported versions of JAX."""

import jax

JAX_VERSION: tuple[int, ...] = jax.__version_info__
