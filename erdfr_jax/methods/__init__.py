"""The ways to learn a session. `interface.py` says what one is, and `erdfr.py` is the paper's."""
