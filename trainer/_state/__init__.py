"""Where training stands."""
