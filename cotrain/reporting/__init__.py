"""Tables and plots of run directories. Only `plotting` and its importers load matplotlib."""
