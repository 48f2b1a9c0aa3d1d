"""Casts and GEMMs that serve all experts of a layer in one launch."""
