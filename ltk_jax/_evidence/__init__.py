"""Choosing a kernel and gamma by the marginal likelihood, which is also called the evidence."""
