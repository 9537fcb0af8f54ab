"""BD-rates and their intervals, and the checks that two curves can be compared."""
