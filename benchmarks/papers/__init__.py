"""The experiments of the ZO-ADMM and NES papers, at a small scale."""
