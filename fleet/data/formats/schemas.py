"""The type that holds the values of two Arrow types, and converting to it."""

import pyarrow as pa

from fleet.data.arrow_values import type_without_views, without_views

_LISTS = (pa.ListType, pa.LargeListType, pa.FixedSizeListType)
_TEXT = (pa.string(), pa.large_string())
_BYTES = (pa.binary(), pa.large_binary())


def plain(kind: pa.DataType) -> pa.DataType:
    """Without the encodings that only say how a writer held the values."""
    return type_without_views(kind.value_type if pa.types.is_dictionary(kind) else kind)


def widest(one: pa.DataType, other: pa.DataType) -> pa.DataType | None:
    """None if they conflict. A 64-bit integer may become a float64, which holds only some: the caller checks."""
    one, other = plain(one), plain(other)
    if one == other or pa.types.is_null(other):
        return one
    if pa.types.is_null(one):
        return other
    both = (one, other)
    for family in (_TEXT, _BYTES):
        if one in family and other in family:
            return family[1]
    if all(isinstance(kind, _LISTS) for kind in both):
        item = widest(one.value_type, other.value_type)
        sizes = {getattr(kind, "list_size", -1) for kind in both}
        if item is None:
            return None
        if any(map(pa.types.is_large_list, both)):
            return pa.large_list(item)
        return pa.list_(item, sizes.pop() if len(sizes) == 1 else -1)
    if all(map(pa.types.is_struct, both)):
        if {field.name for field in one} != {field.name for field in other}:
            return None
        fields = {field.name: widest(field.type, other.field(field.name).type) for field in one}
        return None if any(kind is None for kind in fields.values()) else pa.struct(fields)
    if all(map(pa.types.is_integer, both)):
        if pa.uint64() in both and any(map(pa.types.is_signed_integer, both)):
            return None
    elif all(pa.types.is_integer(kind) or pa.types.is_floating(kind) for kind in both):
        small = all(kind.bit_width <= (16 if pa.types.is_integer(kind) else 32) for kind in both)
        return pa.float32() if small else pa.float64()
    elif one.id != other.id:
        return None
    try:
        schemas = [pa.schema({"column": kind}) for kind in both]
        return pa.unify_schemas(schemas, promote_options="permissive").field(0).type
    except pa.ArrowException:
        return None


def conform(values: pa.Array, kind: pa.DataType) -> pa.Array:
    """Raises an Arrow error rather than change a value."""
    if values.type == kind:
        return values
    if pa.types.is_null(values.type):
        return pa.nulls(len(values), kind)
    if pa.types.is_struct(kind):  # Older versions of Arrow do not cast fields that are in another order.
        children = [conform(values.field(field.name), field.type) for field in kind]
        return pa.StructArray.from_arrays(children, fields=list(kind), mask=values.is_null())
    return without_views(values).cast(kind)
