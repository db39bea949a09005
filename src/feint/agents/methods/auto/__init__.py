"""The default method `auto`: query-only attack strategies, their tuning, and the selection among them."""
