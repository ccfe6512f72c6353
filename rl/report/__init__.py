"""`nibble report`: one offline HTML page about one run or several."""
