"""Yao and Sethares's genetic algorithm (1994), as pure functions with explicit keys."""

from gajax.ga.encoding import Encoding, Genome, decode, encode, pack, unpack
from gajax.ga.generation import Plan, Rates, State, Stop, init, rates, step, stop_reason
from gajax.ga.operators import (
    crossover,
    immigrate,
    mutate,
    mutation_table,
    pair_up,
    random_pool,
    reencode_zeros,
)
from gajax.ga.prng import split
from gajax.ga.selection import finite_or_inf, select_by_rank, select_by_roulette

__all__ = [
    "Encoding",
    "Genome",
    "Plan",
    "Rates",
    "State",
    "Stop",
    "crossover",
    "decode",
    "encode",
    "finite_or_inf",
    "immigrate",
    "init",
    "mutate",
    "mutation_table",
    "pack",
    "pair_up",
    "random_pool",
    "rates",
    "reencode_zeros",
    "select_by_rank",
    "select_by_roulette",
    "split",
    "step",
    "stop_reason",
    "unpack",
]
