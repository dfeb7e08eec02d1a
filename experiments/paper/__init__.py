"""Every result of Yao and Sethares (1994), rerun with many seeds: `python -m experiments.paper`."""
