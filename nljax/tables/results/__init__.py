"""`TableFit`, with its reports and JSON storage."""
