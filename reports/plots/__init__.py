"""Each result's plots. A function named `*_plots` lists them, and the others each draw one.

`drawing.py` has the shared style. `docs/notebooks.md` lists every kind of plot.
"""
