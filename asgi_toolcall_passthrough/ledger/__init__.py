"""Which record belongs to a turn, and what to do with it. Knows no API's key names."""
