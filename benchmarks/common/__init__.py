"""What the benchmark scripts share, and the C and the rank programs that they start."""
