"""The HTTP bridge. It translates and decides nothing."""
