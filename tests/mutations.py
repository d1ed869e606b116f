"""Strategies that damage a valid file, and so get past a reader's first checks."""

import copy

from hypothesis import strategies as st

_JSON = st.recursive(
    st.sampled_from([None, True, False, -1, 0, 2**63, 10**400, 1e-320, "", "\0", "\ud800", "_a"])
    | st.integers()
    | st.floats()
    | st.text(max_size=3),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.text(max_size=2), inner),
    max_leaves=4,
)


def _places(value):
    """Yield each container in parsed JSON, with each of its keys."""
    if isinstance(value, dict | list):
        for key in value if isinstance(value, dict) else range(len(value)):
            yield value, key
            yield from _places(value[key])


@st.composite
def mutated(draw, content):
    """Delete a field at any depth, or give it any value, or that of another field of its type."""
    content = copy.deepcopy(content)
    places = list(_places(content))
    container, key = places[draw(st.integers(0, len(places) - 1))]
    alike = [c[k] for c, k in places if type(c[k]) is type(container[key])]
    change = draw(st.sampled_from(["borrow", "replace", "delete"]))
    if change == "delete":
        del container[key]
    elif change == "borrow":
        container[key] = copy.deepcopy(alike[draw(st.integers(0, len(alike) - 1))])
    else:
        container[key] = draw(_JSON)
    return content


@st.composite
def spliced(draw, data):
    """Replace a stretch of the bytes with others."""
    start = draw(st.integers(0, len(data)))
    end = start + draw(st.integers(0, 3) | st.integers(0, len(data)))
    return data[:start] + draw(st.binary(max_size=4)) + data[end:]
