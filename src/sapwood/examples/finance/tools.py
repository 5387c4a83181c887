"""The accounts, as a tool. Its annotations and docstring are what the model is told."""

from pathlib import Path

import sapwood

ACCOUNTS = sapwood.Database(Path(__file__).with_name("accounts.sql"))


def sql(query: str) -> str:
    """Queries accounts(company, year, revenue, costs, assets, debt)."""
    return ACCOUNTS.query(query)
