"""Find the head: the output layer that the penalty acts on."""
