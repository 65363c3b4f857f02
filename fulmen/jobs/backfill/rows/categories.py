"""Dictionary columns with narrow indices, as pandas gives them. All batches together may have too many values."""

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

_WIDE = pa.int32()


class Categories:
    def __init__(self, schema: pa.Schema) -> None:
        #: The rows' schema, with wider indices in the columns that have turned out to need them.
        self.schema = schema
        self._wide = pa.schema([_widened(field) if _is_narrow(field.type) else field for field in schema])
        self._seen = {field.name: pa.array([], field.type.value_type) for field in schema if _is_narrow(field.type)}

    def widen(self, table: pa.Table) -> pa.Table:
        """Notes the values of a batch, and gives it indices with which it can be joined to any other."""
        for name, seen in list(self._seen.items()):
            self._seen[name] = pc.unique(pa.chunked_array([seen, *(chunk.dictionary for chunk in table[name].chunks)]))
            field = self.schema.field(name)
            if len(self._seen[name]) > np.iinfo(str(field.type.index_type)).max:
                self.schema = self.schema.set(self.schema.get_field_index(name), _widened(field))
                del self._seen[name]
        return with_indices_of(self._wide, table)


def with_indices_of(schema: pa.Schema, table: pa.Table) -> pa.Table:
    for place, field in enumerate(schema):
        if pa.types.is_dictionary(field.type) and table[place].type != field.type:
            table = table.set_column(place, field, table[place].cast(field.type))
    return table


def _is_narrow(kind: pa.DataType) -> bool:
    return bool(pa.types.is_dictionary(kind) and kind.index_type.bit_width < _WIDE.bit_width)


def _widened(field: pa.Field) -> pa.Field:
    return field.with_type(pa.dictionary(_WIDE, field.type.value_type, field.type.ordered))
