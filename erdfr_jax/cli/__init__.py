"""The `erdfr` command. JAX is imported only once the flags are known to be good."""
