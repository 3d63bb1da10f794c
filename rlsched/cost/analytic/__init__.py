"""The analytic cost model: a formula for each nest's time, from counts of instructions and cache traffic."""
