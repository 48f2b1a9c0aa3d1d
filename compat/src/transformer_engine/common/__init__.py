"""What both front ends share."""

from transformer_engine.common import recipe
