"""Reconciling the Arrow types that one column has in several files."""

import contextlib

import pyarrow as pa

from fleet.data.arrow_values import is_list, type_without_views, without_views

_FAMILIES = (
    lambda kind: pa.types.is_integer(kind) or pa.types.is_floating(kind),
    lambda kind: kind in (pa.string(), pa.large_string()),
    lambda kind: kind in (pa.binary(), pa.large_binary()),
)
"""Types are merged only within one of these. Arrow would also merge text with bytes, and decimals with floats."""


def unencoded(kind: pa.DataType) -> pa.DataType:
    """The type without its dictionary and views, which only say how a writer held the values."""
    return type_without_views(kind.value_type if pa.types.is_dictionary(kind) else kind)


def common_type(one: pa.DataType, other: pa.DataType) -> pa.DataType | None:
    """The type that holds both, or None. A 64-bit integer may become a float64, so the caller must check its values."""
    both = one, other = unencoded(one), unencoded(other)
    if one == other or pa.null() in both:
        return other if one == pa.null() else one
    if all(map(is_list, both)) and (item := common_type(one.value_type, other.value_type)) is not None:
        sizes = {getattr(kind, "list_size", -1) for kind in both}
        large = any(map(pa.types.is_large_list, both))
        return pa.large_list(item) if large else pa.list_(item, sizes.pop() if len(sizes) == 1 else -1)
    if all(map(pa.types.is_struct, both)) and {field.name for field in one} == {field.name for field in other}:
        fields = {field.name: common_type(field.type, other.field(field.name).type) for field in one}
        return None if any(kind is None for kind in fields.values()) else pa.struct(fields)
    related = any(all(map(family, both)) for family in _FAMILIES) or one.id == other.id
    signs_differ = pa.uint64() in both and any(map(pa.types.is_signed_integer, both))
    if related and not (signs_differ or is_list(one) or pa.types.is_struct(one)):
        # A small integer would merge into float16, which few operations support.
        schemas = [pa.schema({"": pa.float32() if kind == pa.float16() else kind}) for kind in both]
        with contextlib.suppress(pa.ArrowException):
            return pa.unify_schemas(schemas, promote_options="permissive").field(0).type
    return None


def conform(values: pa.Array, kind: pa.DataType) -> pa.Array:
    """Cast the values to `kind`. This raises an Arrow error rather than change a value."""
    if values.type == kind:
        return values
    if pa.types.is_null(values.type):
        return pa.nulls(len(values), kind)
    if pa.types.is_struct(kind):  # Older versions of Arrow do not cast fields that are in another order.
        children = [conform(values.field(field.name), field.type) for field in kind]
        return pa.StructArray.from_arrays(children, fields=list(kind), mask=values.is_null())
    return without_views(values).cast(kind)
