"""Plans for the implicit GEMM: routes, configurations, their cost, and the launches of the one chosen."""
