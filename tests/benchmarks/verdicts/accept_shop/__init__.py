"""A Django app for `accept_django`: UUID keys, history tables, JSON, timestamps and derived columns."""
