"""Our text format, as Prometheus's own parser reads it."""

from hypothesis import example, given
from hypothesis import strategies as st
from prometheus_client.parser import text_string_to_metric_families

from fastdp.observe.exposition import histogram, labels, write


@given(st.text(), st.floats(allow_nan=False))
@example('a\\n"} 1\nfastdp_b{c="\\', 2**40)
def test_any_text_stays_one_label(text, value):
    written = write({"a": "Help."}, {}, [("a", labels(one=text) + labels(two=None), value)])
    (family,) = text_string_to_metric_families(written)
    assert [each[:3] for each in family.samples] == [("fastdp_a", {"one": text, "two": ""}, value)]


def test_each_family_has_its_help_its_type_and_its_series_together():
    series = [("a_total", labels(n="1"), 1), ("b", "", True), ("a_total", labels(n="2"), 2)]
    series += histogram("c_seconds", "", (1, 2.5), (1, 0, 2), 9.5)
    written = write({"a_total": "A.", "b": "B.", "none": "N."}, {"c_seconds": "C."}, series)
    assert [
        (family.name, family.type, family.documentation, [each[:3] for each in family.samples])
        for family in text_string_to_metric_families(written)
    ] == [
        ("fastdp_a", "counter", "A.", [("fastdp_a_total", {"n": str(n)}, n) for n in (1, 2)]),
        ("fastdp_b", "gauge", "B.", [("fastdp_b", {}, 1)]),
        ("fastdp_none", "gauge", "N.", []),
        (
            *("fastdp_c_seconds", "histogram", "C."),
            [
                ("fastdp_c_seconds_bucket", {"le": "1.0"}, 1),
                ("fastdp_c_seconds_bucket", {"le": "2.5"}, 1),
                ("fastdp_c_seconds_bucket", {"le": "+Inf"}, 3),
                ("fastdp_c_seconds_count", {}, 3),
                ("fastdp_c_seconds_sum", {}, 9.5),
            ],
        ),
    ]
