"""Every setting, the presets, and the way from flags to a checked `Config`. It imports no JAX."""
