# Drops only exact duplicates, also from WARC, WET and HTML files.
deduplication: exact
filters: []
languages: []
