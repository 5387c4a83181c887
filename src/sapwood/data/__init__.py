"""Reading task files and drawing tasks from them."""
