"""The practitioner's functions. The photo commands are thin wrappers around them."""
