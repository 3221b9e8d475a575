"""Other engines' interfaces."""
