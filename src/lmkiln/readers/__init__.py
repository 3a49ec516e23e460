"""Users' files as typed records. Every field and row is either used, or counted and named as unread.

`tables` and `documents` open the formats. `layouts` decides what a table's fields mean, and gives the `records`.
"""
