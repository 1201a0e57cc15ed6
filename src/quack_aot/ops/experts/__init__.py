"""A mixture of experts: its routing, its steps, and the layer that chains them."""
