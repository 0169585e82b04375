"""Draws the ranks of a layout on their hosts, in a terminal or as SVG."""
