"""Video clips of the first evaluation episode, rendered by replaying its actions in a subprocess."""
