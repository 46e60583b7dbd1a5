import sys

from erdfr_jax.cli.main import main

sys.exit(main())
