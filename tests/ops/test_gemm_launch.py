from hypothesis import example, given
from hypothesis import strategies as st

from quack_aot.runtime.plan import inverse

LARGEST = 2**31 - 1


@given(st.integers(1, LARGEST), st.integers(0, LARGEST))
@example(1, LARGEST)
@example(LARGEST, LARGEST)
@example(2**30 + 1, LARGEST)
def test_an_inverse_divides_exactly(divisor, x):
    shift, factor = divmod(inverse(divisor), 2**32)
    for dividend in (x, x - x % divisor, max(0, x - x % divisor - 1)):
        assert dividend * factor >> shift == dividend // divisor
