import jax
import numpy as np
import pytest
import reference_ga

from gajax import ga

ENCODINGS = ["unsigned", "gray", "ones_complement"]


@pytest.mark.parametrize("encoding", ENCODINGS)
def test_every_8_bit_gene_decodes_as_reference(encoding):
    genome = ga.Genome([8], encoding)
    bits = np.unpackbits(np.arange(256, dtype=np.uint8)[:, None], axis=1).astype(bool)
    expected = [reference_ga.decode_gene(gene, encoding) for gene in bits]
    assert ga.decode(ga.pack(bits, genome), genome)[0].tolist() == expected


@pytest.mark.parametrize("seed", range(6))
@pytest.mark.slow
def test_random_genomes_round_trip_and_match_the_reference(seed):
    rng = np.random.default_rng(seed)
    lengths = [32, *rng.integers(2, 33, 4)]
    genome = ga.Genome(lengths, rng.choice(ENCODINGS, 5).tolist())
    bits = rng.random((40, sum(lengths))) < 0.5
    with jax.enable_x64(True):
        pool = ga.pack(bits, genome)
        gene_integers = np.asarray(ga.decode(pool, genome, np.int64))
        assert pool.dtype == np.uint32
        assert (ga.unpack(pool, genome) == bits).all()
        assert (
            ga.decode(ga.encode(gene_integers, genome), genome, np.int64) == gene_integers
        ).all()
    assert gene_integers.T.tolist() == [
        reference_ga.decode_chromosome(b, lengths, genome.encodings) for b in bits
    ]


def test_adjacent_gray_codes_differ_by_one_bit():
    codes = np.asarray(ga.encode(np.arange(1024)[None], ga.Genome([10], "gray")))[0]
    assert (np.bitwise_count(codes[1:] ^ codes[:-1]) == 1).all()


@pytest.mark.parametrize("arguments", [([],), ([33],), ([0],), ([4], "grey"), ([4], ["gray"] * 2)])
def test_invalid_genome_raises(arguments):
    with pytest.raises(ValueError, match=r"bits|gray"):
        ga.Genome(*arguments)
