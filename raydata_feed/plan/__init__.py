"""The cutters and the position: NumPy only, with no Ray and no I/O."""
