"""A kernel that writes gradients, and the merge of the partial sums that it may leave."""

import functools
from collections.abc import Callable, Mapping

from xnorm._cuda import grids
from xnorm._cuda.grids import Grid
from xnorm._cuda.job import Job
from xnorm._cuda.launches import Kernel, Launch, ScratchLayout, padded
from xnorm._cuda.layouts import DeviceArray
from xnorm._cuda.walks import Loops, Walk, without


class Writer:
    """The last pass. Each of its pieces sums the gradients along the loops `summed`.

    If that leaves nothing to add, it writes them. Otherwise it writes partial sums to the scratch.
    """

    def __init__(
        self, job: Job, summed: Loops, kernel: Callable[[Mapping[str, DeviceArray]], Kernel]
    ) -> None:
        """`kernel` makes it, from the arrays that it is to write."""
        self._job, self._kernel = job, kernel
        self._spanned = without(job.loops, summed)
        self._left_over = without(job.shared, summed)

    def partial_bytes(self, size: int) -> int:
        """Of one piece's sums of one gradient."""
        return padded(self._job.size_of(self._spanned, size) * self._job.real.itemsize)

    def with_partials(self, scratch: ScratchLayout, size: int, pieces: int) -> ScratchLayout:
        gradients = len(self._job.recipe.summed)
        if not gradients or (pieces == 1 and not self._left_over):
            return scratch
        each, start = self.partial_bytes(size), scratch.size
        return ScratchLayout(*scratch[:2], start, each, start + pieces * gradients * each)

    def at_once(self, size: int, grid: Grid) -> int:
        """The tiles that the device runs together, if there are several pieces."""
        return self._partial.at_once(size, grid)

    def kernel(self, scratch: ScratchLayout) -> Kernel:
        return self._partial if scratch.partial_bytes else self._direct

    def launches(self, size: int, grid: Grid, scratch: ScratchLayout, pieces: int) -> list[Launch]:
        launch = self.kernel(scratch).launch(size, grid, scratch)
        if not scratch.partial_bytes:
            return [launch]
        summaries = pieces * self._job.size_of(self._left_over, size)
        merging = grids.merging_gradients(self._job, size, summaries, pieces)
        return [launch, self._merge.launch(size, merging, scratch)]

    @functools.cached_property
    def _partials(self) -> dict[str, DeviceArray]:
        job, names = self._job, self._job.recipe.summed
        piece_stride = f"({len(names)} * t.partial_bytes)"
        offsets = (f"p.table.partials + {i} * p.table.partial_bytes" for i in range(len(names)))
        return {
            name: job.in_scratch("real", job.real.itemsize, self._spanned, offset, piece_stride)
            for name, offset in zip(names, offsets, strict=True)
        }

    @functools.cached_property
    def _direct(self) -> Kernel:
        return self._kernel(self._job.named(self._job.element_outputs))

    @functools.cached_property
    def _partial(self) -> Kernel:
        return self._kernel(self._job.named(self._job.recipe.stored) | self._partials)

    @functools.cached_property
    def _merge(self) -> Kernel:
        job, file = self._job, "merge_gradients"
        walk = Walk(job.sizes, without(job.loops, job.shared), self._left_over, True, 1)
        partials = {f"partial_{name}": array for name, array in self._partials.items()}
        arrays = partials | job.named(job.recipe.summed)
        return Kernel(job, file, file, walk, job.settings.merge_gradients, arrays, held=partials)
