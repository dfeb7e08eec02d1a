"""Text, HTML and plot output for results."""
