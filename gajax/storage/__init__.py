"""The file format: its schema, its reader and writer, and the migration from older versions."""

from gajax.storage.atomic import AnyPath, check_writable, open_atomic

__all__ = ["AnyPath", "check_writable", "open_atomic"]
