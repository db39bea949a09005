"""Data loading for classifiers: arrays, data sets, image directories, label files and tabular data."""
