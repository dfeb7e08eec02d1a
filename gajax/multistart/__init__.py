"""The default search: a pure step over independent groups, and its host driver."""
