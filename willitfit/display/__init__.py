"""Tables and plots in a notebook, text in a terminal."""
