"""Says in one line how a run reads an env's spaces."""

from collections.abc import Iterable
from typing import Any

from canter.core.record import Key, key_parts

_MOST_NAMES = 6


def describe(interface: Any) -> str:
    stacked = f", over the last {interface.frame_stack} steps" * (interface.frame_stack > 1)
    return f"observes {'; '.join(_observed(interface))}{stacked}; acts by {_acted(interface)}"


def _observed(interface: Any) -> list[str]:
    features, parts = interface.features, []
    if features.entries:
        return [f"{_names(features.entries)} as they are, for your network"]
    if features.vectors:
        one_hots = sum(vector.size for vector in features.vectors.values() if vector.is_choice)
        how = f" ({one_hots:,} of them one-hot)" * bool(one_hots)
        parts.append(f"{_names(features.vectors)} as a vector of {features.vector_size:,}{how}")
    for index, (key, image) in enumerate(features.images.items()):
        shape = "x".join(map(str, features.shapes[f"image_{index}"]))
        what = "grid of codes" if image.holds_codes else "image"
        thinned = f", thinned to 1 pixel in {image.stride} a side" * (image.stride > 1)
        parts.append(f"{_names([key])} as a {shape} {what}{thinned}, divided by {image.divisor:g}")
    for entities in features.sequences:
        name = _names([entities.prefix or "observation"])
        parts.append(
            f"{name} as a set of up to {interface.capacity:,} entities of {entities.width:,} numbers"
        )
    return parts


def _acted(interface: Any) -> str:
    actions, parts = interface.actions, []
    if len(actions.counts) == 1:
        parts.append(f"a choice among {actions.counts[0]:,}")
    elif actions.in_parts:
        parts.append(
            f"{len(actions.counts):,} choices with a head each ({actions.mask_size:,} options in all)"
        )
    elif actions.counts:
        parts.append(f"one choice among the {actions.size:,} combinations of {len(actions.counts)}")
    if parts and interface.mask_key:
        parts[0] += ", masked"
    if actions.numbers:
        radius, centre, low, high = actions._stretch
        span = f"{(centre - radius).min():g} to {(centre + radius).max():g}"
        beyond = ((high > centre + 2 * radius) | (low < centre - 2 * radius)).any()
        numbers = f"{actions.numbers:,} number{'s' * (actions.numbers > 1)}"
        parts.append(
            f"{numbers} with no limit, explored first from {span}" if beyond else f"{numbers} from {span}"
        )
    return " and ".join(parts)


def _names(keys: Iterable[Key]) -> str:
    names = [".".join(key_parts(key)) for key in keys]
    return ", ".join(names[:_MOST_NAMES]) + f" and {len(names) - _MOST_NAMES} more" * (
        len(names) > _MOST_NAMES
    )
