"""From users' files, the Hub and the teacher's own words to packed rows of tokens."""
