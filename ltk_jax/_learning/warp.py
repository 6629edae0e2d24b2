"""A warp that leaves indicators as they are."""

import jax
import jax.numpy as jnp

from ltk_jax._base.pytrees import pytree
from ltk_jax.kernels import MonotoneWarp
from ltk_jax.kernels._measures import rounded
from ltk_jax.kernels._rows import Header


@pytree
class LeadingWarp(MonotoneWarp):
    """A `MonotoneWarp` of the first columns, one for each row of `knots`. The rest are kept.

    >>> from ltk_jax.kernels import Linear
    >>> LeadingWarp(Linear(), [[0, 4]]).diagonal([[2.0, 3.0]]).tolist()
    [9.25]
    """

    def _map(self, rows: jax.Array) -> jax.Array:
        d = len(self.knots)
        if d == rows.shape[-1]:
            return super()._map(rows)
        return jnp.hstack([super()._map(rows[..., :d]), rounded(rows[..., d:])])

    def _header(self, header: Header) -> Header:
        super()._header(Header(min([header.width, *self._shape("knots")[:1]])))
        return Header(header.width, header.names)
