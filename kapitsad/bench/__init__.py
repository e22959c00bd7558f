"""The benchmarks, and the shapes and random weights that they use."""
