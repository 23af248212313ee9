"""Networks for tests that call the device loop themselves."""

from roicache.cache_schema import Recipe
from roicache.extract.workers.jobs import Network


def exact_network(loop, spec, taps, precision="fp32", grid=None, **rounding):
    """Its values come back as float32, unless `rounding` says otherwise."""
    shapes = loop.probe(spec, taps, precision, [], grid).shapes
    recipes = {tap: Recipe(taps={tap: shape}, **{"dtype": "float32", **rounding}) for tap, shape in shapes.items()}
    return Network(spec, precision, recipes)
