"""The arithmetic of order, batches and positions. It uses only NumPy, with no Ray and no I/O."""
