"""Command-line options. An option group is a dataclass that a command takes as one parameter."""
