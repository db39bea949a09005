"""Attacks that train a network. Only `attacks` and `config` can be imported without torch."""
