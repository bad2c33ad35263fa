"""Results as text, tables, plots and HTML pages. Nothing here computes a figure.

Start with `display.py`, whose one table says how each kind of result is shown. A new result gets a
row there, a function in `text/`, and perhaps plots in `plots/`. Text is built from the pieces of
`formatting.py`, each of which is also HTML, so a notebook and a terminal say the same.
"""
