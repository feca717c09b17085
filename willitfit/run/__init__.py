"""`willitfit run`: a script is run, watched, judged and written up, each by one module."""
