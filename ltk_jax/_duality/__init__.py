"""What the four problems share: the loss's dual, the bound, the gap and the status."""
