"""Every configuration schema, and loading values into them from YAML."""
