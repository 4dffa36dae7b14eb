"""The container engine, its builders, containers and registries."""
