"""Parts of the lab that only tests and benchmarks use."""
