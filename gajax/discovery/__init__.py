"""Term selection: regressions and the GA propose subsets, and free-run simulation ranks them."""
