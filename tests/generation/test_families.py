"""Every family's decode steps, on each kind of cache, against the unpatched model and fp32."""

import pytest
from support.generation import (
    FAMILIES,
    compare,
)


@pytest.mark.parametrize("by_layer", [False, True], ids=["whole", "by_layer"])
@pytest.mark.parametrize("kind", ["dynamic", "static", "whole"])
@pytest.mark.parametrize("family", FAMILIES)
def test_steps_agree_with_the_unpatched_model(family, kind, by_layer, make, calls):
    compare(family, make.device, kind, calls, kind != "whole", by_layer)
