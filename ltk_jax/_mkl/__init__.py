"""The one problem under every fit: minimise E(sum_j lambda_j K_j) over a set of weights."""
