"""Distilling a model's screener from unlabelled slides, and trying the shortcut on others."""
