"""Multi-task kernels: the task fits, and the solver that works on their coefficients."""
