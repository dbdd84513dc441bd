"""Structured answers: the JSON schema of an `output` type, and the parser of answers of that type.

Start at `output_type.py`. `portable_schema.py` reduces the schema to what every provider accepts.
`unions.py` and `union_members.py` add tags to the members of a union that could be confused, by
rewriting pydantic's schemas with `core_schemas.py`.
"""
