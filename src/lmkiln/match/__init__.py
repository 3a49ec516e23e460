"""Finding the stored question that is closest to a new one."""
