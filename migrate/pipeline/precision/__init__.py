"""--precision: lower a proven fp32 graph as far as the tolerance allows."""
