"""How work reaches a device: capabilities, launches, operators and the autocast scope."""
