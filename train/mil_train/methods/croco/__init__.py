"""CroCo: two branches that teach each other."""
