"""What evaluation and the gate report: records, plots and Markdown."""
