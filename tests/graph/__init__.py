import pytest

pytest.register_assert_rewrite("tests.graph.runs")
