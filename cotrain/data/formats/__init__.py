"""One reader per file format. `cotrain.data.tables` dispatches to them."""
