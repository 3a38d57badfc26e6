from pytest_numgold.environment.matching import labels

HERE = {"device": "cpu", "torch.threads": 1, "cpu": "Intel", "numpy.version": "2.0"}


def test_width_and_device_are_enough_where_they_differ():
    others = HERE | {"torch.threads": 8, "cpu": "AMD"}, HERE | {"device": "cuda"}
    assert labels([HERE, *others]) == ["width 1 on cpu", "width 8 on cpu", "width 1 on cuda"]


def test_otherwise_each_gets_what_tells_it_apart():
    amd = HERE | {"cpu": "AMD", "numpy.version": "2.2"}
    assert labels([HERE, amd, HERE | {"numpy.version": "2.1"}]) == [
        "width 1 on cpu (cpu Intel, numpy.version 2.0)",
        "width 1 on cpu (cpu AMD)",
        "width 1 on cpu (cpu Intel, numpy.version 2.1)",
    ]


def test_long_values_stay_short_and_distinct():
    found = labels([HERE | {"$XLA_FLAGS": x} for x in ("", "-" * 200 + "a", "-" * 200 + "b")])
    assert found[0] == "width 1 on cpu ($XLA_FLAGS unset)"
    assert len(set(found)) == 3
    assert max(map(len, found)) < 80
