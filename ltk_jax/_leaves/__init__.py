"""Any kernel on many rows: a low-rank part over all of them, and the rest within leaves."""
