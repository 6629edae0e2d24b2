"""A kernel with warps and mixings, learned on small blocks of rows from a table of any size."""
