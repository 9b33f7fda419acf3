"""What belongs to the whole process: the build lock, threads, forks and the floating-point mode."""
