"""ZO-ADMM (score-based or decision-based), BO-ADMM and BO-ZO-ADMM (both score-based).

Zhao et al., "On the Design of Black-box Adversarial Examples by Leveraging Gradient-free Optimization and
Operator Splitting Method", ICCV 2019. Symbols (delta, z, u, gamma, rho, eta, nu, Q) follow the paper.
"""
