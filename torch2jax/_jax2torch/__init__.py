"""The other direction: a JAX function inside torch. It uses the converters, and no custom call."""
