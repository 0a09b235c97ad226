"""Gathering converted records with their labels and their units."""
