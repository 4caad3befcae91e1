"""Every private or version-dependent torch call, behind a plain name."""
