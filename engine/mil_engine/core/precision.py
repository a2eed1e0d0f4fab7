"""The number types that an encoder can run in."""

from typing import Literal

Precision = Literal["fp32", "fp16", "bf16", "int8"]
