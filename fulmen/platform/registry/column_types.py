"""Column types that hold the same values, in the same order, in SQLite and in PostgreSQL."""

import sqlalchemy as sa


class _PostgresText(sa.TypeDecorator[str]):
    """PostgreSQL refuses NUL. A reason that quotes one would else fail every runner that tried to record it."""

    impl = sa.Text(collation="C")
    cache_ok = True

    def process_bind_param(self, value: str | None, dialect: sa.Dialect) -> str | None:
        return value and value.replace("\0", "\N{REPLACEMENT CHARACTER}")


Integer = sa.Integer().with_variant(sa.BigInteger(), "postgresql")
Text = sa.Text().with_variant(_PostgresText(), "postgresql")
