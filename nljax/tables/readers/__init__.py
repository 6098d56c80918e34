"""Read files, frames and workbooks into typed columns, and those into a panel."""
