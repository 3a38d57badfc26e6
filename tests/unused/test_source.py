import pytest

from pytest_numgold.unused.source import SourceFile

KEPT = "def test_kept(): pass\n"


@pytest.mark.parametrize(
    ("source", "may_generate"),
    [
        ("if SLOW:\n    @expand([1])\n    def test_big(x): pass", True),
        ("@expand([1] if SLOW else [], name_func=name)\ndef test_other(x): pass", True),
        ("@ddt\nclass TestKept: pass", True),
        ("class TestKept(metaclass=Generating): pass", True),
        ("if SLOW:\n    define_tests()", True),
        ("for size in sizes():\n    add_test(size)", True),
        ("class TestKept: pass\nadd_tests(TestKept, backends())", True),
        ("add_tests(sys.modules[__name__])", True),
        ("", False),
        ("np.random.seed(0)", False),
        ("@pytest.fixture\ndef test_data(): pass", False),
        ("@functools.cache\ndef helper(): pass", False),
        ("@mock.patch('a.b')\ndef test_kept(b): pass", False),
        ("try:\n    import torch\nexcept ImportError:\n    torch = None", False),
        ("if __name__ == '__main__':\n    pytest.main()", False),
    ],
)
def test_code_that_may_define_a_test_elsewhere(tmp_path, source, may_generate):
    (file := tmp_path / "test_it.py").write_text(KEPT + source)
    assert SourceFile(file).may_generate("test_big_0", {"test_kept", "TestKept"}) == may_generate


@pytest.mark.parametrize(
    ("source", "names", "lacks"),
    [
        ("class TestA: pass\nif GPU:\n    TestA.test_gpu = print", ["TestA", "test_gpu"], False),
        ("class TestA: pass", ["TestA", "test_gpu"], True),
        ('""">>> 1"""', ["test_it"], False),
        ("", ["test_it"], True),
    ],
)
def test_names_without_a_definition(tmp_path, source, names, lacks):
    (file := tmp_path / "test_it.py").write_text(source)
    assert SourceFile(file).lacks(names) == lacks
