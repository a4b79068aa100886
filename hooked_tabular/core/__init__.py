"""What every other part speaks of: hook points, runs, names, selections, layouts, configs."""
