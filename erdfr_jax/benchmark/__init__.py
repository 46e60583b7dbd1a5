"""A benchmark run as a process: devices, progress, signals, checkpoints and results."""
