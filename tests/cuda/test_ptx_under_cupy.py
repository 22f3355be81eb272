"""The PTX of CuPy's own compilations, interpreted under the stand-in driver.

Only there does CuPy write an ElementwiseKernel's whole source, and pack its parameters.
"""

import pytest

pytest.importorskip("cupy")

from tests.support import libcuda, ptx
from tests.support.processes import run

pytestmark = pytest.mark.thorough

SCRIPT = """
    import itertools
    from tests.support import nvrtc
    from tests.support.ptx import under_cupy
    from xnorm._check import cuda, families

    launched = under_cupy.install({0})
    calls = [c for c in itertools.chain(*families.CALLS.values()) if c.startswith("elementwise")]
    for call in calls:
        wrong = families.disagreement(cuda.evaluate(call), families.evaluate(call))
        assert not wrong, (call, wrong)
    assert sum("CUPY_FOR" in source for source in launched) == 4  # the rest need a RawKernel

    # The other tests compile without CuPy's help, and must get the same code.
    raw = [source for source in launched if "CUPY_FOR" not in source]
    assert raw and all(launched[source] == nvrtc.ptx(source, {0}) for source in raw)
"""


@ptx.each_architecture
def test_elementwise_calls_as_cupy_compiles_and_launches_them(architecture):
    run(SCRIPT.format(architecture), **libcuda.environment(), CUPY_CACHE_IN_MEMORY="1")
