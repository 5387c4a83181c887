"""The seams, and the records that cross them."""
