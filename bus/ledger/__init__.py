"""A participant's memory: one set of SQL over thin drivers."""
