"""Reading what people type: names, values, and YAML documents."""
