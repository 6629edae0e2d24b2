"""Reading version 1 of the format, which held private names. Nothing here follows today's code."""

from typing import Any

from ltk_jax._io import names
from ltk_jax._io.decoding import Decoder
from ltk_jax.constraints import Constraint

# Its private names, and what later versions call them. All its other names stand.
_CLASSES = {
    "_RowStatistics": "RowStatistics",
    "_Nystroem": "NystroemFeatures",
    "_Fourier": "FourierFeatures",
    "ScaledViews": "ViewScaling",
}
_FIELDS = {
    "_groups": "groups",
    "_scale": "independent_scale",
    "_within": "within",
    "_mean": "mean",
    "_order": "order",
    "_group": "group_index",
    "_pattern": "sparsity_pattern",
    "_column_names": "column_names",
    "_center": "center",
    "_normalize": "normalize",
    "_kinds": "kernels",
    "_units": "distance_factors",
    "_training": "row_statistics",
    "_exact": "landmarks",
    "_method": "method",
    "_means": "means",
    "_scales": "scales",
    "_is_cosine": "cosine",
    "_views_": "view_scaling_",
    "_kinds_": "kernels_",
    "_factors_": "kernel_factors_",
    "_feature_map_": "feature_map_",
    "_linear_coef_": "feature_coef_",
}


class Version1Decoder(Decoder):
    """It hands each node on as version 2 would have written it."""

    def decode(self, node: Any) -> Any:
        match node:
            case {"sparse": [values, rows, columns, shape]}:
                node = {"sparse": ["coo_array", values, {"tuple": [rows, columns]}, shape, None]}
            case {"object": [name, state]}:
                name = _CLASSES.get(name, name) if isinstance(name, str) else name
                known = names.schema_of(self._class(name)).fields
                named = {x: new for x in state if (new := _FIELDS.get(x, x)) in known}
                others = {x: state[x] for x in state if x not in named}
                node = {"object": [name, {new: state[x] for x, new in named.items()}, others]}
        return super().decode(node)

    def _build(self, cls: Any, state: dict[str, Any]) -> Any:
        """Of an outside object it held an estimator's `vars`, or else a dataclass's fields."""
        if cls.__module__.startswith("ltk_jax."):
            return super()._build(cls, state)
        if not (hasattr(cls, "get_params") or issubclass(cls, Constraint)):
            return cls(**state)
        built = object.__new__(cls)
        vars(built).update(state)
        return built
