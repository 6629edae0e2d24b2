"""K + gamma / w, factored once: its solve, log determinant, leverages and variances."""
