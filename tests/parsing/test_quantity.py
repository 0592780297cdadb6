import pytest

from fastdp.model import Error
from fastdp.parsing.quantity import quantity

AMOUNTS = {
    "0": 0,
    "250": 250,
    "1k": 1000,
    "4.35k": 4350,
    "16Gi": 16 << 30,
    ".5Ki": 512,
    "1Pi": 1 << 50,
    "1E": 10**18,
    "1E3": 1000,
    "12e6": 12_000_000,
    "2500m": 2,
    "1.5Gi": 3 << 29,
    "966367641600m": 966367641,
}


@pytest.mark.parametrize(("text", "amount"), AMOUNTS.items())
def test_amounts(text, amount):
    assert quantity(text) == amount


@pytest.mark.parametrize("text", ["", "Gi", "1K", "1 Gi", "1GiB", "1e999", "9" * 400, "nan", "٣"])
def test_anything_else_is_refused(text):
    with pytest.raises(Error, match="is not a quantity"):
        quantity(text)
