"""From graphs of ATen operations to the core's."""
