"""Pure functions of arrays and series: signatures, trends, the ledger and the verdict."""
