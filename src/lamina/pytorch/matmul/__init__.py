"""Dense, grouped and skinny GEMMs."""
