"""The report. It sees only the JSON document, so the page, the JSON and the terminal cannot disagree."""
