"""The launches that quantise and dequantise."""
