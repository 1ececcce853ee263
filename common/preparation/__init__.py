"""From a `RunConfig` to a `Job`: datasets, heads, the initial model and defaults. No framework is loaded."""
