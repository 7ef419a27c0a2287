# Cleans every source with FineWeb's settings. WARC, WET and HTML files are cleaned like this by default.
deduplication: minhash
filters: [gopher_repetition, gopher_quality, fineweb_quality, repeated_lines]
languages: [en, zh]
