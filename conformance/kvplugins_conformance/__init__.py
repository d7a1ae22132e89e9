"""Checks that a policy keeps the rules, through the public contract alone.

In a test file:

    @pytest.mark.parametrize("case", cases("my_policy"), ids=str)
    def test_conformance(case):
        case.run()
"""

from ._cases import cases
from ._driver import replay

__all__ = ["cases", "replay"]
