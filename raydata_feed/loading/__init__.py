"""The loader: iteration, saved state and the copy to a device."""
