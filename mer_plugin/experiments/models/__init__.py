"""Networks, and the meta-learners that adapt them."""
