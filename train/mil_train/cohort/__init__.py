"""The training cohort: its splits, its copies, and its bags."""
