"""The `layer_router` through which SGLang 1.0.1's attention back ends reach a pool."""

from typing import Any, NamedTuple

from torch import Tensor

from kvjax.errors import InvalidArgumentError
from kvjax.planning.plans import Plan


class Route(NamedTuple):
    sub_pool: str
    """The name of the layer's group."""
    part: str
    index: int  # type: ignore[assignment]
    window: int | None


class SubPool(NamedTuple):
    name: str
    layer_ids: tuple[int, ...]
    window: int | None


class RoutedLayer(NamedTuple):
    """One layer's keys and values. `view` is the `SGLangPool`."""

    route: Route
    view: Any
    view_layer_id: int

    def key(self) -> Tensor:
        return self.view.get_key_buffer(self.view_layer_id)

    def value(self) -> Tensor:
        return self.view.get_value_buffer(self.view_layer_id)

    def kv(self) -> tuple[Tensor, Tensor]:
        return self.key(), self.value()

    def store(self, layer: Any, loc_info: Any, *args: Any, **kwargs: Any) -> None:
        self.view.set_kv_buffer(layer, loc_info, *args, **kwargs)

    def store_mla(self, layer: Any, loc_info: Any, *args: Any, **kwargs: Any) -> None:
        self.view.set_mla_kv_buffer(layer, loc_info, *args, **kwargs)

    def read_mla(self, layer: Any, loc: Tensor, dst_dtype: Any = None) -> tuple[Tensor, Tensor]:
        return self.view.get_mla_kv_buffer(layer, loc, dst_dtype)


def attention_routes(plan: Plan) -> dict[int, Route]:
    found = {}
    for layer_id, routes in enumerate(plan.routes):
        if route := routes.get("attention"):
            group = plan.groups[route.group]
            window = group.retention.num_tokens if group.retention.is_local else None
            found[layer_id] = Route(group.name, "kv", route.index, window)
    return found


class LayerRouter:
    """Each group of attention layers is a sub-pool of the same name.

    None is SGLang's "swa", whose slots its back ends translate from those of "full". A window
    group has tables of its own.
    """

    def __init__(self, pool: Any, routes: dict[int, Route]) -> None:
        self._pool, self._routes = pool, routes

    def route(self, layer_id: int) -> Route:
        if layer_id not in self._routes:
            raise InvalidArgumentError(
                f"Layer {layer_id!r} keeps no keys or values. These do: {list(self._routes)}."
            )
        return self._routes[layer_id]

    def layer(self, layer_id: int) -> RoutedLayer:
        return RoutedLayer(self.route(layer_id), self._pool, layer_id)

    read = layer
    """SGLang waits here for pages from the host. kvjax's tiers load them before the step."""

    def layer_ids(self) -> tuple[int, ...]:
        return tuple(self._routes)

    def sub_pools(self) -> tuple[SubPool, ...]:
        windows = {route.sub_pool: route.window for route in self._routes.values()}
        return tuple(
            SubPool(name, tuple(i for i in self._routes if self.plays(i, name)), window)
            for name, window in windows.items()
        )

    def sub_pool(self, name: str) -> SubPool | None:
        return next((each for each in self.sub_pools() if each.name == name), None)

    def routes_to(self, sub_pool: str) -> bool:
        return self.sub_pool(sub_pool) is not None

    def plays(self, layer_id: int, role: str) -> bool:
        return self.route(layer_id).sub_pool == role
