"""Reads users' tables where they lie: Parquet folders, Delta Lake, Iceberg and SQL databases."""
