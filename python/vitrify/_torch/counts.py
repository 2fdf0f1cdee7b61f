"""Has Vitrify's traces allow 0 and 1 for the number of results that a custom operation counts.

An old name, which torchvision's `nms` uses, promises at least 2.
"""

import functools
from typing import Any

from torch._library.fake_impl import FakeImplCtx

from vitrify._torch import dynamo


@functools.cache
def install() -> None:
    usual = FakeImplCtx.create_unbacked_symint

    def create(context: FakeImplCtx, **bounds: Any) -> Any:
        if dynamo.is_tracing_for_vitrify():
            return context.new_dynamic_size(**bounds)
        return usual(context, **bounds)

    FakeImplCtx.create_unbacked_symint = create  # type: ignore[assignment, method-assign]
