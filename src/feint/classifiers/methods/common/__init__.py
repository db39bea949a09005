"""Components that several attacks share: gradient estimators, losses, line search and sampling."""
