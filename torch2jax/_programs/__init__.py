"""A function, its derivatives, its batches and the tape."""
