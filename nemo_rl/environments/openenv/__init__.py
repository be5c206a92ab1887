"""OpenEnv servers as environments. Their protocol is spoken directly, so the package `openenv` is not needed here."""
