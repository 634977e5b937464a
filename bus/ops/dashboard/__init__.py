"""The web page: its routes, what they answer, and the files of the page itself."""
