"""C kernels for a CPU, compiled at first use. Each caller has plain torch for where they can't run."""
