"""`Sheets`, under the name that programs which train know it by."""

from mil_engine.cohort.sheet import Sheets

__all__ = ["Sheets"]
