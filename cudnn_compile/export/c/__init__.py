"""A plan as C source: tables of its launches, after a runtime that is the same for every plan."""
