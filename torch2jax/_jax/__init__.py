"""The primitive, its lowering and its sharding."""
