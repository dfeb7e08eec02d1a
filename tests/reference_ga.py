"""The paper's operators on unpacked bits, in plain Python. It shares no code with gajax."""

import numpy as np


def split_genes(chromosome, lengths):
    return np.split(np.asarray(chromosome), np.cumsum(lengths)[:-1])


def decode_gene(bits, encoding):
    if encoding == "gray":
        bits = np.cumsum(bits) % 2
    if encoding == "ones_complement" and bits[0]:
        return -decode_gene(~bits, "unsigned")
    return int("".join(str(int(bit)) for bit in bits), 2)


def decode_chromosome(chromosome, lengths, encodings):
    return [
        decode_gene(*pair) for pair in zip(split_genes(chromosome, lengths), encodings, strict=True)
    ]


def rank_errors(errors):
    return sorted(range(len(errors)), key=lambda i: errors[i] if np.isfinite(errors[i]) else np.inf)


def find_crossover_points(first_parent, second_parent, first_child, second_child):
    """Return each crossover index at which the parents' genes produce the children's genes."""
    return [
        index
        for index in range(1, len(first_parent))
        if list(first_child) == [*first_parent[:index], *second_parent[index:]]
        and list(second_child) == [*second_parent[:index], *first_parent[index:]]
    ]


def is_valid_crossover(first_parent, second_parent, first_child, second_child, lengths):
    genes = zip(
        *(
            split_genes(chromosome, lengths)
            for chromosome in (first_parent, second_parent, first_child, second_child)
        ),
        strict=True,
    )
    return all(find_crossover_points(*gene_group) for gene_group in genes)
