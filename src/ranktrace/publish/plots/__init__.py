"""Charts as SVG. They take plain values and know nothing of tables.

Text stays text, so that the leak scan reads it, and the same values give the same bytes.
"""
