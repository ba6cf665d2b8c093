"""Lower precision, written into the graph as casts or as QuantizeLinear and DequantizeLinear."""
