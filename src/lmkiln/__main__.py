from lmkiln.cli import launch

launch()
