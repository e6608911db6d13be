"""Running a program on XLA's buffers."""
