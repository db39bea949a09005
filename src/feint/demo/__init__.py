"""Small models that ship with feint. `NOTICE` credits their data."""
