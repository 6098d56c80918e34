"""A self-contained HTML page that explains a plan to a non-technical reader."""
