"""`auto`, the default black-box attack on classifiers. `attack.py` selects among its strategies."""
