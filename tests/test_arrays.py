"""The reader's compiled loops, against Arrow and NumPy."""

import numpy as np
import polars as pl
import pyarrow as pa
import pyarrow.csv
import pytest

from kqn_dist.data import arrays, sorting
from kqn_dist.data.reading.cells import MISSING
from kqn_dist.data.reading.fields import Fields


def random_texts(rng, count, letters="ab\0", longest=20):
    return [
        "".join(letters[i] for i in rng.integers(len(letters), size=rng.integers(longest)))
        for _ in range(count)
    ]


@pytest.mark.parametrize("quoted", [True, False])
def test_fields_are_those_that_arrow_finds(quoted):
    rng, names = np.random.default_rng(0), ["a", "b", "c"]
    markers = [
        f"{before}{marker}{after}" for marker in MISSING for before in ("", " ") for after in ("", " ")
    ]
    plain = [
        *markers,
        "",
        "Na",
        "NAN",
        "  NA",
        "\0NA",
        "é",
        'a"b',
        'a""',
        ' "a"',
        "x" * 16,
        "y" * 17,
        "z" * 150,
    ]
    inside = ['""', ",", "\n", "\r\n", "\r", "a", "NA"] if quoted else ['""', "a"]

    def cell():
        if rng.random() < 0.7:
            return plain[rng.integers(len(plain))]
        return f'"{random_texts(rng, 1, inside, 5)[0]}"' + rng.choice(["", "", "tail", 'x"'])

    for _ in range(200):
        lines = [
            ",".join(cell() for _ in names) if rng.random() < 0.9 else "" for _ in range(rng.integers(20))
        ]
        text = "".join(line + rng.choice(["\n", "\r\n", "\r"]) for line in lines)
        data = (text + f"{cell()},,{cell()}" + rng.choice(["", "\n", "\r"])).encode()
        expected = pyarrow.csv.read_csv(
            pa.BufferReader(data),
            pyarrow.csv.ReadOptions(use_threads=False, column_names=names),
            pyarrow.csv.ParseOptions(
                quote_char=quoted and '"', ignore_empty_lines=False, newlines_in_values=True
            ),
            pyarrow.csv.ConvertOptions(
                column_types=dict.fromkeys(names, pa.binary()),
                null_values=markers,
                strings_can_be_null=True,
                quoted_strings_can_be_null=False,
            ),
        )
        found = Fields.of(np.frombuffer(data, np.uint8), ",", quoted)
        assert (found.is_open, found.misfits(3).tolist()) == (False, [])
        assert b"".join(map(found.record, range(len(found)))) == data
        for position, column in enumerate(expected):
            assert found.column(position, 3).to_pylist() == column.fill_null(b"").to_pylist(), data


@pytest.mark.parametrize("count", [0, 1, 50, 20_000])
def test_encoding_gives_arrows_codes(count):
    texts = pa.array(random_texts(np.random.default_rng(count), count + 3), pa.string())[3:]
    codes, values = arrays.encode(texts)
    assert pa.DictionaryArray.from_arrays(codes, values).equals(texts.dictionary_encode())


@pytest.mark.parametrize("kind", [pa.string(), pa.bool_(), pa.int32(), pa.int64()])
@pytest.mark.parametrize("blanks", [0, 0.3])
def test_scattering_undoes_taking(kind, blanks):
    rng = np.random.default_rng(0)
    values = pa.array(rng.integers(-2, 3, 100) ** 9, mask=rng.random(100) < blanks).cast(kind)
    places = rng.permutation(100).astype(np.uint32)
    taken = values.take(places)
    assert arrays.scatter(pa.chunked_array([taken[:13], taken[13:13], taken[13:]]), places).equals(values)


@pytest.mark.parametrize("bits", [8, 16, 32])
def test_narrowing_keeps_every_value(bits):
    edge = 2 ** (bits - 1)
    for values, width in (([-edge, edge - 1], bits), ([0, edge], 2 * bits), ([-edge - 1, -1], 2 * bits)):
        found = arrays.narrowed(pa.chunked_array([values]))
        assert (found.to_pylist(), found.type.bit_width) == (values, width)


def test_the_sort_order_is_numpys_for_keys_of_any_width():
    rng = np.random.default_rng(0)
    for _ in range(200):
        size, halves = (
            rng.choice([0, 1, 2, 64, 65, 1000]),
            2 ** rng.choice([0, 5, 30, 53, 63], rng.integers(1, 5)).astype(object),
        )
        keys = [rng.choice(rng.integers(-half, half, 6), size) for half in halves]
        order = sorting.sort_order(*keys)
        assert order.tolist() == np.lexsort(keys[::-1]).tolist()
    rows = pl.DataFrame({"plain": [3, 4, 5], "blank": [1, None, 2], "text": ["a", "b", "c"]})
    assert sorting.take(rows, np.array([2, 0, 1], np.uint32)).equals(rows[[2, 0, 1]])
