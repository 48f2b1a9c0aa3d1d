"""Records and settings that import no framework."""
