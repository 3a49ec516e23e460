"""Speech from text with Suno's Bark, on the same model and executors as everything else."""
