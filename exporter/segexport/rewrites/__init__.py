"""Exact rewrites: each reduces the network's cost and changes no result beyond rounding."""
