"""The recurrent layers of hybrid models, computed on flat batches of token trees."""
