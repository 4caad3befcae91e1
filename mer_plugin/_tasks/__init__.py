"""Read tasks in every accepted form, match them to the initial parameters, and validate them."""
