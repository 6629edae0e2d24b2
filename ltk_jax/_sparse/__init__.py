"""Linear models under the penalty Omega."""
