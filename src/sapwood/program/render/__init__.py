"""A record as a listing, a drawing or a page."""
