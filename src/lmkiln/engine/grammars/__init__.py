"""What a reply may be, written in the Lark dialect of llguidance. `engine/constraints.py` enforces it."""
