"""Random matrices, formed or drawn product by product."""
