"""What a table's fields mean. Each module here reads files as one kind of record.

A row's reader takes out of the row each field that it uses. Whatever is left is counted, and named as unread.
"""
