"""The query efficiency of `auto`, compared with the best published attacks."""
