"""Infrastructure that classifiers and agents share. It imports no other package of feint."""
