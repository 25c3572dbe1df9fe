"""What tests and benchmarks both use: real jobs, networks between them, kills, and a reference L-BFGS."""
