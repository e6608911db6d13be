"""Runs the code that a CUDA call takes, on a machine without a GPU: `make gpu-rehearsal`."""
